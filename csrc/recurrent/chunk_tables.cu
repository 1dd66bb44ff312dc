// The table of each chunk and head, as chunks.cuh defines it. Grid (chunks, blocks of four heads), and a warp for each.
//
// The tensor cores multiply the chunk's queries and keys with each other. Then a lane stands for a token, and makes
// that column of each matrix. Decays are multiplied up, since a difference of summed logarithms loses small ones after
// a large.
#include "recurrent/chunks.cuh"

constexpr int kWarps = 4;

struct Params {
  Chunks chunks;
  Tokens q, k, dt, beta;
  Floats a_log, dt_bias;
};

// Each token's vector times each token's.
struct alignas(16) Gram {
  float values[kChunkTokens][kChunkTokens + 4];

  TM_DEVICE void store(const float (&sums)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[lane_id() / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane_id() % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
};

struct Grams {
  Gram qq, qk, kk;
};

// 32 channels of 16 tokens. A sum over channels may take them in any order, so a lane just loads eight of two tokens.
struct Channels {
  uint4 tokens[2];

  TM_DEVICE Channels(const Tokens& from, int first, int count, int key_head, int part) {
    const int channel = 32 * part + lane_id() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = 8 * half + lane_id() / 4;
      const u16* place = from.data + (first + token) * from.stride + key_head * kKeyWidth + channel;
      tokens[half] = token < count && channel < kKeyWidth ? __ldca(reinterpret_cast<const uint4*>(place)) : uint4{};
    }
  }

  TM_DEVICE void multiply(float (&sums)[2][4], const Channels& other) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 b = other.tokens[half];
      H::mma(sums[half], {tokens[0].x, tokens[1].x, tokens[0].y, tokens[1].y}, b.x, b.y);
      H::mma(sums[half], {tokens[0].z, tokens[1].z, tokens[0].w, tokens[1].w}, b.z, b.w);
    }
  }
};

TM_DEVICE void multiply(const Params& p, Grams& grams, int first, int count, int key_head) {
  float qq[2][4] = {}, qk[2][4] = {}, kk[2][4] = {};
#pragma unroll
  for (int part = 0; part < ceil_div(kKeyWidth, 32); ++part) {
    const Channels q(p.q, first, count, key_head, part), k(p.k, first, count, key_head, part);
    q.multiply(qk, k);
    if (kCorrects) q.multiply(qq, q), k.multiply(kk, k);
  }
  grams.qk.store(qk);
  if (kCorrects) grams.qq.store(qq), grams.kk.store(kk);
  __syncwarp();  // the lanes read each other's sums
}

// A token past the run's end neither decays the state nor adds to it.
struct Gates {
  float decay = 1.0f, gain = 0.0f;

  TM_DEVICE Gates(const Params& p, int token, bool exists, int head) {
    if (!exists) return;
    const auto at = [&](const Tokens& from) { return H::to_float(__ldcg(from.data + token * from.stride + head), 0); };
    const float step = softplus(at(p.dt) + p.dt_bias[head]);
    decay = expf(-expf(p.a_log[head]) * step);
    gain = kCorrects ? sigmoid(at(p.beta)) : step;
  }
};

TM_DEVICE float of_token(float value, int token) { return __shfl_sync(kAllLanes, value, token); }

// The lane's column of `solve`, by forward substitution. `overlaps` is kk, decayed from each column's token to each
// row's.
TM_DEVICE void solve(float (&column)[kChunkTokens], const Gram& overlaps, int own, float gain, float key_norm) {
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    float known = 0.0f;
#pragma unroll
    for (int earlier = 0; earlier < token; ++earlier)
      known = fmaf(overlaps.values[token][earlier], column[earlier], known);
    column[token] = of_token(gain * key_norm, token) * (float(token == own) - of_token(key_norm, token) * known);
  }
}

TM_DEVICE void fill(Table& table, Grams& grams, const Gates& gates) {
  const int own = lane_id() % kChunkTokens;
  const bool writes = lane_id() < kChunkTokens;
  const float query_norm = kCorrects ? rsqrtf((grams.qq.values[own][own] + kNormEps) * kKeyWidth) : 1.0f;
  const float key_norm = kCorrects ? rsqrtf(grams.kk.values[own][own] + kNormEps) : 1.0f;
  __syncwarp();                          // the diagonal is read before its column changes
  float whole = 1.0f, until_own = 1.0f;  // the decays from the chunk's start
  float since_own = 0.0f;                // what is left of the lane's token
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    const float decay = of_token(gates.decay, token), norm = kCorrects ? of_token(query_norm, token) : 1.0f;
    whole *= decay;
    since_own *= decay;
    if (token == own) {
      until_own = whole;
      since_own = kCorrects ? 1.0f : gates.gain;
    }
    if (writes) table.mix[token][own] = for_tf32(norm * since_own * grams.qk.values[token][own]);
    if (writes && kCorrects) grams.kk.values[token][own] *= since_own;
  }
  if (writes) {
    table.key_factors[own] = until_own * key_norm;
    table.query_factors[own] = until_own * query_norm;
    table.carried[own] = since_own;
    table.decay[own] = whole;
  }
  if constexpr (kCorrects) {
    __syncwarp();  // the overlaps are written
    float column[kChunkTokens];
    solve(column, grams.kk, own, gates.gain, key_norm);
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token) {
      if (writes) table.solve[token][own] = for_tf32(column[token]);
    }
  }
}

// The last one whose chunks start no later.
TM_DEVICE int run_of(const Chunks& chunks, int chunk) {
  int low = 0;
  for (int high = chunks.runs.runs - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (chunks.first_of(middle) <= chunk) low = middle;
    else high = middle - 1;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 5) chunk_tables(const __grid_constant__ Params p) {
  __shared__ Grams grams[kWarps];
  follow_previous_kernel();
  const int warp = threadIdx.x / 32, head = blockIdx.y * kWarps + warp;
  const int index = run_of(p.chunks, blockIdx.x);
  const Run run = p.chunks.runs[index];
  const int first = run.start + (int(blockIdx.x) - p.chunks.first_of(index)) * kChunkTokens, count = run.end - first;
  if (head >= p.chunks.heads || count <= 0 || !p.chunks.takes(run)) return;
  const int own = lane_id() % kChunkTokens;
  const Gates gates(p, first + own, own < count, head);
  multiply(p, grams[warp], first, count, head / p.chunks.group);
  fill(p.chunks.table(blockIdx.x, head), grams[warp], gates);
}
