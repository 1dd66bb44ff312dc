// A short convolution of each channel over runs of tokens. Grid (blocks of tokens, blocks of channels).
//
// A thread takes eight channels. Position p of a request lies in row p % capacity of its slot. The thread that has a
// run's first token computes all that read the slot, and then writes it, so no other thread touches that memory.
#include "recurrent/runs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kTaps = settings::kTaps;

struct Params {
  Runs runs;
  const uint4* x;
  i64 x_stride;  // in chunks of eight, like `chunks`
  const uint4* weight;
  const uint4* bias;
  uint4* inputs;
  uint4* out;
  int chunks, capacity, block_tokens;
};

struct Channels {
  const Params& p;
  int chunk;
  uint4 weights[kTaps];  // [8 channels][kTaps]
  uint4 bias;

  TM_DEVICE Channels(const Params& p, int chunk) : p(p), chunk(chunk) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) weights[i] = __ldca(p.weight + kTaps * chunk + i);
    bias = p.bias ? __ldca(p.bias + chunk) : uint4{};
  }

  TM_DEVICE uint4* held(const Run& run, int position) const {
    return p.inputs + (i64(run.slot) * p.capacity + position % p.capacity) * p.chunks + chunk;
  }

  TM_DEVICE uint4 input(const Run& run, int token) const {
    if (token >= run.start) return __ldca(p.x + token * p.x_stride + chunk);
    const int position = run.position + token - run.start;
    return position < 0 ? uint4{} : __ldcg(held(run, position));
  }

  TM_DEVICE void store(int token, uint4 words) const { p.out[i64(token) * p.chunks + chunk] = words; }

  TM_DEVICE void convolve(const Run& run, int token) const {
    uint4 words[kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) words[tap] = input(run, token - (kTaps - 1) + tap);
    Eight<H> sums(bias);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Eight<H> x(words[tap]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int place = i * kTaps + tap;
        sums.values[i] = fmaf(x.values[i], Eight<H>(weights[place / 8]).values[place % 8], sums.values[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 && settings::kSilu; ++i) sums.values[i] *= sigmoid(sums.values[i]);
    store(token, Eight<H>::pack(sums.values));
  }

  TM_DEVICE void take(const Run& run, int token) const {
    if (run.position < 0) return store(token, {});
    if (run.slot < 0) return store(token, {kNanPair, kNanPair, kNanPair, kNanPair});
    const bool is_first = token == run.start;
    if (!is_first && token < run.start + kTaps - 1) return;
    const int end = is_first ? min(run.end, token + kTaps - 1) : token + 1;
#pragma unroll 1
    for (int own = token; own < end; ++own) convolve(run, own);
    for (int own = max(run.start, run.end - p.capacity); is_first && own < run.end; ++own)
      *held(run, run.position + own - run.start) = input(run, own);
  }
};

extern "C" __global__ void __launch_bounds__(128) causal_conv(const __grid_constant__ Params p) {
  const int chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const int first = blockIdx.x * p.block_tokens, end = min(first + p.block_tokens, p.runs.tokens);
  if (!p.runs.early) follow_previous_kernel();
  const Channels channels(p, min(chunk, p.chunks - 1));
  int index = p.runs.index_of(first);
  Run run = p.runs[index];
  if (run.start == first && run.position >= 0 && run.slot >= 0) {
    for (int position = max(0, run.position - kTaps + 1); position < run.position; ++position)
      prefetch_line(channels.held(run, position));
  }
  if (p.runs.early) follow_previous_kernel();
  for (int token = first; token < end && chunk < p.chunks; ++token) {
    while (run.end <= token) run = p.runs[++index];
    channels.take(run, token);
  }
}
