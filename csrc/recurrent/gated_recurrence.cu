// The gated delta rule and Mamba-2's scan, token by token on a state in registers.
//
// Grid (runs and one more for the padding, heads, blocks of 32 value columns). The columns of a state are independent.
// Eight lanes share two of them, and each lane holds every eighth group of four key channels. The block's warps first
// prepare a tile of tokens in shared memory, and load the next tile's while they go through it.
//
// A slot holds the state at position `folded`, and a ring with the tokens since then: the log. A short run adds to the
// log and leaves the state as it is, which lets the next run take tokens back, and saves most writes of the state.
// The log never holds more than half its rows, so a run's own rows are none that another block still reads.
#include "recurrent/inputs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kKeyWidth = settings::kKeyWidth;
constexpr bool kCorrects = settings::kCorrects;    // the delta rule
constexpr bool kByChannel = settings::kByChannel;  // a decay for each key channel

constexpr int kWarps = 4, kColumns = 32, kTileTokens = settings::kTileTokens;
constexpr bool kLoadsAhead = kTileTokens > kWarps;  // a build for steps saves those registers
constexpr int kParts = ceil_div(kKeyWidth, 32);     // of 32 key channels
constexpr int kDecayParts = kByChannel ? kParts : 1;
constexpr int kDueTokens = 4;  // to read more from the log at each step takes longer than to write the state

struct Params {
  Runs runs;
  Tokens q, k, v, dt, beta;
  Floats a_log, dt_bias, skip;
  float* states;  // [slots, heads, value width, kKeyWidth]
  float* log;     // [slots, heads, rows, key, added values and decays]
  int* folded;    // [slots, heads, value width]
  Pair* out;
  int group, value_width, log_rows;
  int chunks_follow;  // they take the runs that are too long for the log, from a state with nothing left in it
};

// Channels past the keys' width hold zeros.
struct alignas(16) Token {
  float q[32 * kParts], k[32 * kParts];
  float decays[kByChannel ? 32 * kParts : 2];
  float values[kColumns];  // from the log: what the token added
  float gain, overlap;     // of the values; and q times k
};

TM_DEVICE bool has_channel(int part) { return kKeyWidth % 32 == 0 || 32 * part + lane_id() < kKeyWidth; }

TM_DEVICE int lane_column() { return blockIdx.z * kColumns + lane_id(); }

// A head's constants, as a lane needs them.
struct Rates {
  float rate;
  float biases[kDecayParts];

  TM_DEVICE explicit Rates(const Params& p) : rate(-expf(p.a_log[blockIdx.y])) {
#pragma unroll
    for (int part = 0; part < kDecayParts; ++part) {
      const int channel = min(32 * part + lane_id(), kKeyWidth - 1);
      biases[part] = p.dt_bias[kByChannel ? blockIdx.y * kKeyWidth + channel : blockIdx.y];
    }
  }
};

// A token on its way from memory. A warp takes it, a channel of each part a lane.
struct Loaded {
  u16 q[kParts], k[kParts], dt[kDecayParts], v, beta;

  TM_DEVICE void load(const Params& p, int token) {
    const auto at = [&](const Tokens& from, int place, bool exists) {
      return exists ? __ldcg(from.data + token * from.stride + place) : u16(0);
    };
    const int head = blockIdx.y;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int channel = 32 * part + lane_id();
      q[part] = at(p.q, head / p.group * kKeyWidth + channel, has_channel(part));
      k[part] = at(p.k, head / p.group * kKeyWidth + channel, has_channel(part));
      if constexpr (kByChannel) dt[part] = at(p.dt, head * kKeyWidth + channel, has_channel(part));
    }
    if (!kByChannel) dt[0] = at(p.dt, head, true);
    v = at(p.v, head * p.value_width + lane_column(), lane_column() < p.value_width);
    beta = at(p.beta, head, kCorrects);
  }

  TM_DEVICE void prepare(Token& token, const Rates& rates) const {
    float q_squares = 0.0f, k_squares = 0.0f, overlap = 0.0f;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float query = H::to_float(q[part], 0), key = H::to_float(k[part], 0);
      q_squares = fmaf(query, query, q_squares);
      k_squares = fmaf(key, key, k_squares);
      overlap = fmaf(query, key, overlap);
    }
    const float q_factor = kCorrects ? rsqrtf((warp_sum(q_squares) + kNormEps) * kKeyWidth) : 1.0f;
    const float k_factor = kCorrects ? rsqrtf(warp_sum(k_squares) + kNormEps) : 1.0f;
    overlap = warp_sum(overlap) * q_factor * k_factor;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      token.q[32 * part + lane_id()] = H::to_float(q[part], 0) * q_factor;
      token.k[32 * part + lane_id()] = H::to_float(k[part], 0) * k_factor;
    }
    float step;
#pragma unroll
    for (int part = 0; part < kDecayParts; ++part) {
      step = softplus(H::to_float(dt[part], 0) + rates.biases[part]);
      if (kByChannel || lane_id() == 0) token.decays[32 * part + lane_id()] = expf(rates.rate * step);
    }
    token.values[lane_id()] = H::to_float(v, 0);
    if (lane_id() > 0) return;
    token.gain = kCorrects ? sigmoid(H::to_float(beta, 0)) : step;
    token.overlap = overlap;
  }
};

// A row of the log.
struct Logged {
  float* keys;
  float* added;
  float* decays;

  TM_DEVICE Logged(const Params& p, i64 head, int position) {
    const int width = kKeyWidth + p.value_width + (kByChannel ? kKeyWidth : 1);
    keys = p.log + (head * p.log_rows + position % p.log_rows) * width;
    added = keys + kKeyWidth;
    decays = added + p.value_width;
  }

  // A warp calls these.

  TM_DEVICE void prefetch() const { prefetch_line(keys + min(32 * lane_id(), int(decays - keys))); }

  TM_DEVICE void read(const Params& p, Token& token) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int channel = 32 * part + lane_id();
      token.k[channel] = has_channel(part) ? __ldcg(keys + channel) : 0.0f;
      if (kByChannel || channel == 0) token.decays[channel] = has_channel(part) ? __ldcg(decays + channel) : 0.0f;
    }
    token.values[lane_id()] = lane_column() < p.value_width ? __ldcg(added + lane_column()) : 0.0f;
  }

  TM_DEVICE void write_key(const Token& token) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int channel = 32 * part + lane_id();
      if (has_channel(part)) keys[channel] = token.k[channel];
      if (has_channel(part) && (kByChannel || channel == 0)) decays[channel] = token.decays[channel];
    }
  }
};

// A thread's share of the state.
struct State {
  float4 cells[2][kParts];

  TM_DEVICE static int own_pair() { return threadIdx.x / 8; }
  TM_DEVICE static int column() { return blockIdx.z * kColumns + 2 * own_pair(); }
  TM_DEVICE static int channel(int part) { return 32 * part + threadIdx.x % 8 * 4; }
  TM_DEVICE static float4 own(const float* row, int part) {
    return *reinterpret_cast<const float4*>(row + channel(part));
  }

  // Calls visit(cell, its place in memory) for the cells that exist.
  template <typename Visit>
  TM_DEVICE void each(const Params& p, i64 head, Visit visit) {
    if (column() >= p.value_width) return;
    float4* first = reinterpret_cast<float4*>(p.states + (head * p.value_width + column()) * kKeyWidth + channel(0));
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      if (kKeyWidth % 32 == 0 || channel(i / 2) < kKeyWidth)
        visit(cells[i % 2][i / 2], first + i % 2 * kKeyWidth / 4 + i / 2 * 8);
    }
  }

  TM_DEVICE void decay(const Token& token) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float all = token.decays[0];
      const float4 by = kByChannel ? own(token.decays, part) : float4{all, all, all, all};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float4& cell = cells[i][part];
        cell = {cell.x * by.x, cell.y * by.y, cell.z * by.z, cell.w * by.w};
      }
    }
  }

  TM_DEVICE float2 times(const float* row) const {
    float sums[2][2] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float4 x = own(row, part);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 cell = cells[i][part];
        sums[i][0] = fmaf(cell.z, x.z, fmaf(cell.x, x.x, sums[i][0]));
        sums[i][1] = fmaf(cell.w, x.w, fmaf(cell.y, x.y, sums[i][1]));
      }
    }
    return {warp_sum<8>(sums[0][0] + sums[0][1]), warp_sum<8>(sums[1][0] + sums[1][1])};
  }

  TM_DEVICE void add(const Token& token, float2 values) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float4 k = own(token.k, part);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float by = i ? values.y : values.x;
        float4& cell = cells[i][part];
        cell = {fmaf(k.x, by, cell.x), fmaf(k.y, by, cell.y), fmaf(k.z, by, cell.z), fmaf(k.w, by, cell.w)};
      }
    }
  }

  TM_DEVICE static float2 values_of(const Token& token) {
    return reinterpret_cast<const float2*>(token.values)[own_pair()];
  }

  // Both products read the state before the token adds to it, so their shuffles overlap.
  TM_DEVICE Pair step(const Token& token, float skip, float2& added) {
    decay(token);
    const float2 values = values_of(token), known = kCorrects ? times(token.k) : float2{}, found = times(token.q);
    added = {token.gain * (values.x - known.x), token.gain * (values.y - known.y)};
    add(token, added);
    return H::to_pair(fmaf(skip, values.x, fmaf(token.overlap, added.x, found.x)),
                      fmaf(skip, values.y, fmaf(token.overlap, added.y, found.y)));
  }
};

struct Block {
  const Params& p;
  Token* tile;
  Run run;
  i64 head;  // among all slots'
  State state = {};

  TM_DEVICE static int warp() { return warp_uniform(threadIdx.x / 32); }

  TM_DEVICE bool writes() const { return threadIdx.x % 8 == 0 && State::column() < p.value_width; }

  TM_DEVICE Pair& result(int token) const {
    return p.out[((i64(token) * gridDim.y + blockIdx.y) * p.value_width + State::column()) / 2];
  }

  TM_DEVICE void fill(Pair value) const {
    if (State::column() >= p.value_width) return;
#pragma unroll 1
    for (int token = run.start + threadIdx.x % 8; token < run.end; token += 8) result(token) = value;
  }

  // Returns the tokens that came from the log, or -1 if the slot does not hold the run's position.
  TM_DEVICE int restore() {
    if (run.position == 0) return 0;
    const int folded = __ldcg(p.folded + head * p.value_width + blockIdx.z * kColumns);
    state.each(p, head, [](float4& cell, const float4* place) { cell = __ldcg(place); });
    if (warp() < run.position) Logged(p, head, run.position - 1 - warp()).prefetch();
    if (folded < 0 || folded > run.position || run.position - folded > p.log_rows / 2) return -1;
    for (int first = folded; first < run.position; first += kTileTokens) {
      const int count = min(kTileTokens, run.position - first);
#pragma unroll 1
      for (int i = warp(); i < count; i += kWarps) Logged(p, head, first + i).read(p, tile[i]);
      __syncthreads();  // the tile is written
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        state.decay(tile[i]);
        state.add(tile[i], State::values_of(tile[i]));
      }
      __syncthreads();  // the tile has been read
    }
    return run.position - folded;
  }

  TM_DEVICE void store(int position) {
    state.each(p, head, [](const float4& cell, float4* place) { *place = cell; });
    __syncthreads();  // every thread has read `folded`
    if (warp() == 0 && lane_column() < p.value_width) p.folded[head * p.value_width + lane_column()] = position;
  }

  TM_DEVICE void load(Loaded (&loaded)[kTileTokens / kWarps], int first) const {
#pragma unroll
    for (int i = 0; i < kTileTokens / kWarps; ++i) {
      if (const int token = first + i * kWarps + warp(); token < run.end) loaded[i].load(p, token);
    }
  }

  TM_DEVICE void advance(int pending) {
    const int length = run.end - run.start;
    const bool is_logged = length <= p.log_rows / 2;
    if (p.chunks_follow && !is_logged) {
      if (run.position == 0 || pending) store(run.position);
      return;
    }
    const Rates rates(p);
    const float skip = p.skip[blockIdx.y];
    Loaded loaded[kTileTokens / kWarps];
    load(loaded, run.start);
    // One comparison, because with two the build for steps spills.
    const bool is_due = pending + length > min(length + kDueTokens - 1, p.log_rows / 2);
    if (is_logged && (run.position == 0 || is_due)) store(run.position);

    for (int first = run.start; first < run.end; first += kTileTokens) {
      const int count = min(kTileTokens, run.end - first), position = run.position + first - run.start;
#pragma unroll
      for (int i = 0; i < kTileTokens / kWarps; ++i) {
        if (i * kWarps + warp() < count) loaded[i].prepare(tile[i * kWarps + warp()], rates);
      }
      if (kLoadsAhead) load(loaded, first + kTileTokens);
      __syncthreads();  // the tile is written
#pragma unroll 1
      for (int i = warp(); i < count && is_logged && blockIdx.z == 0; i += kWarps)
        Logged(p, head, position + i).write_key(tile[i]);
#pragma unroll(kLoadsAhead ? 2 : 1)
      for (int i = 0; i < count; ++i) {
        float2 added;
        const Pair results = state.step(tile[i], skip, added);
        if (writes()) result(first + i) = results;
        if (is_logged && writes()) {
          float* place = Logged(p, head, position + i).added + State::column();
          place[0] = added.x;
          place[1] = added.y;
        }
      }
      if (!kLoadsAhead) load(loaded, first + kTileTokens);
      __syncthreads();  // the tile has been read
    }
    if (!is_logged) store(run.position + length);
  }
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) gated_recurrence(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(kTileTokens * sizeof(Token) <= settings::kSharedBytes, "the launcher provides this much");
  if (!p.runs.early) follow_previous_kernel();
  const Run run = p.runs[blockIdx.x];
  Block block = {p, reinterpret_cast<Token*>(memory), run, i64(run.slot) * gridDim.y + blockIdx.y};
  const bool has_work = run.start < run.end && run.position >= 0 && run.slot >= 0;
  const int pending = has_work ? block.restore() : -1;
  if (p.runs.early) follow_previous_kernel();
  if (pending >= 0) block.advance(pending);
  else block.fill(run.position < 0 ? 0 : kNanPair);
}
