// Takes a state through a long run's chunks, as chunks.cuh defines them.
//
// A block has 64 value columns of one run and head. Each warp holds 16 of them, by all key channels, as the sums of its
// products, and those same registers are the next products' operand. So the warps share nothing but the ring of chunks.
// All is transposed: a fragment's rows r and r + 8 are the value columns 2 r and 2 r + 1, which makes a pair to store.
//
// gated_recurrence.cu has brought each slot's state to its run's position, or given NaN where it could not.
#include "recurrent/chunks.cuh"

constexpr int kWarps = 4, kThreads = 32 * kWarps, kColumns = 16 * kWarps, kStages = 3;
static_assert(kKeyWidth % 16 == 0, "a load of matrices takes 16 channels");

struct Params {
  Chunks chunks;
  Tokens q, k, v;
  Floats skip;
  float* states;  // [slots, heads, value width, kKeyWidth]
  int* folded;    // [slots, heads, value width]
  Pair* out;
  int value_width;
};

// The padding puts eight tokens in different banks.
template <int kWidth>
struct alignas(16) Tile {
  u16 values[kChunkTokens][kWidth + 8];

  // What lies past `count` tokens or `width` channels becomes zero.
  TM_DEVICE void copy(const u16* source, i64 stride, int count, int width) {
    constexpr int kPieces = kChunkTokens * kWidth / 8;
#pragma unroll
    for (int first = 0; first < kPieces; first += kThreads) {
      const int piece = first + threadIdx.x, token = piece / (kWidth / 8), channel = piece % (kWidth / 8) * 8;
      const bool exists = token < count && channel < width;
      if (kPieces % kThreads == 0 || piece < kPieces)
        copy_16_or_zero(&values[token][channel], exists ? source + token * stride + channel : source, !exists);
    }
  }

  // For a load of matrices, whose number is 2 * (half of the tokens) + (half of these 16 channels).
  TM_DEVICE const u16* row(int channel) const {
    return &values[lane_id() / 16 * 8 + lane_id() % 8][channel + lane_id() / 8 % 2 * 8];
  }
};

struct Stage {
  Tile<kKeyWidth> q, k;
  Tile<kColumns> v;
  Table table;
};

TM_DEVICE void multiply(float (&sums)[4], const float (&a)[4], Pair b) {
  mma_tf32(sums, a, H::to_float(b, 0), H::to_float(b, 1));
}

// A warp's 16 value columns by a chunk's tokens, in two halves.
struct Fragment {
  float values[2][4] = {};

  TM_DEVICE static int token(int half, int odd) { return 8 * half + lane_id() % 4 * 2 + odd; }
  TM_DEVICE static int column() { return threadIdx.x / 32 * 16 + lane_id() / 4 * 2; }

  TM_DEVICE static Fragment of(const Tile<kColumns>& tile) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Pair pair = *reinterpret_cast<const Pair*>(&tile.values[token(i / 4, i % 2)][column()]);
      out.values[i / 4][i % 4] = H::to_float(pair, i % 4 / 2);
    }
    return out;
  }

  TM_DEVICE Fragment scaled(const Row& factors) const {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out.values[i / 4][i % 4] = values[i / 4][i % 4] * (i % 2 ? factors.own(i / 4).y : factors.own(i / 4).x);
    return out;
  }

  TM_DEVICE Fragment plus(float factor, const Fragment& other) const {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out.values[i / 4][i % 4] = fmaf(factor, other.values[i / 4][i % 4], values[i / 4][i % 4]);
    return out;
  }

  TM_DEVICE Fragment as_operand() const {
    Fragment out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out.values[i / 4][i % 4] = for_tf32(values[i / 4][i % 4]);
    return out;
  }

  // Adds a lower triangular matrix of tokens times `other`.
  TM_DEVICE void add_product(const Row* matrix, const Fragment& other) {
    const Fragment operand = other.as_operand();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int earlier = 0; earlier <= half; ++earlier) {
        const float2 b = matrix[8 * half + lane_id() / 4].own(earlier);
        mma_tf32(values[half], operand.values[earlier], b.x, b.y);
      }
    }
  }
};

// A warp's share of the state.
struct State {
  float cells[kKeyWidth / 8][4];

  // Calls visit(cell, the next cell, their place in memory).
  template <typename Visit>
  TM_DEVICE void each(float* own_column, Visit visit) {
#pragma unroll
    for (int i = 0; i < kKeyWidth / 4; ++i) {
      float* place = own_column + i % 2 * kKeyWidth + i / 2 * 8 + lane_id() % 4 * 2;
      visit(cells[i / 2][i % 2 * 2], cells[i / 2][i % 2 * 2 + 1], reinterpret_cast<float2*>(place));
    }
  }

  TM_DEVICE void read(const Stage& stage, Fragment& by_queries, Fragment& by_keys) const {
#pragma unroll
    for (int channel = 0; channel < kKeyWidth; channel += 16) {
      u32 q[4], k[4];
      load_matrices(q, stage.q.row(channel));
      if (kCorrects) load_matrices(k, stage.k.row(channel));
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const float* own = cells[channel / 8 + part];
        const float operand[4] = {for_tf32(own[0]), for_tf32(own[1]), for_tf32(own[2]), for_tf32(own[3])};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (kCorrects) multiply(by_keys.values[half], operand, k[2 * half + part]);
          multiply(by_queries.values[half], operand, q[2 * half + part]);
        }
      }
    }
  }

  TM_DEVICE void update(const Stage& stage, const Fragment& added) {
    const Fragment operand = added.scaled(stage.table.carried).as_operand();
    const float decay = stage.table.decay.values[0];
#pragma unroll
    for (int channel = 0; channel < kKeyWidth; channel += 16) {
      u32 k[4];
      load_matrices_transposed(k, stage.k.row(channel));
#pragma unroll
      for (int i = 0; i < 8; ++i) cells[channel / 8 + i / 4][i % 4] *= decay;
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix)
        multiply(cells[channel / 8 + matrix % 2], operand.values[matrix / 2], k[matrix]);
    }
  }

  // Returns the chunk's results.
  TM_DEVICE Fragment advance(const Stage& stage, float skip) {
    Fragment found, known, added;
    read(stage, found, known);
    const Fragment v = Fragment::of(stage.v);
    if (kCorrects) added.add_product(stage.table.solve, v.plus(-1.0f, known.scaled(stage.table.key_factors)));
    else added = v;
    update(stage, added);
    Fragment results = found.scaled(stage.table.query_factors).plus(skip, v);
    results.add_product(stage.table.mix, added);
    return results;
  }
};

struct Block {
  const Params& p;
  int index, head, first_column;
  Run run;
  int first_chunk;

  // The last runs come first, since in a pass with a step they are the long ones.
  TM_DEVICE explicit Block(const Params& p) : p(p) {
    const int parts = ceil_div(p.value_width, kColumns), heads = p.chunks.heads;
    index = p.chunks.runs.runs - 1 - blockIdx.x / (parts * heads);
    head = blockIdx.x / parts % heads;
    first_column = blockIdx.x % parts * kColumns;
    run = p.chunks.runs[index];
    first_chunk = p.chunks.first_of(index);
  }

  // Among all slots' and heads'.
  TM_DEVICE i64 state_column() const { return (i64(run.slot) * p.chunks.heads + head) * p.value_width + first_column; }

  TM_DEVICE void copy(Stage& stage, int chunk) const {
    const int first = run.start + chunk * kChunkTokens, count = run.end - first,
              keys = head / p.chunks.group * kKeyWidth;
    if (count > 0) {
      stage.q.copy(p.q.data + first * p.q.stride + keys, p.q.stride, count, kKeyWidth);
      stage.k.copy(p.k.data + first * p.k.stride + keys, p.k.stride, count, kKeyWidth);
      const u16* values = p.v.data + first * p.v.stride + head * p.value_width + first_column;
      stage.v.copy(values, p.v.stride, count, p.value_width - first_column);
      const uint4* table = reinterpret_cast<const uint4*>(&p.chunks.table(first_chunk + chunk, head));
#pragma unroll
      for (int done = 0; done < sizeof(Table) / 16; done += kThreads) {
        const int piece = done + threadIdx.x;
        if (piece < sizeof(Table) / 16) copy_16(reinterpret_cast<uint4*>(&stage.table) + piece, table + piece);
      }
    }
    commit_copies();
  }

  TM_DEVICE void store(const Fragment& results, int chunk) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = run.start + chunk * kChunkTokens + Fragment::token(i / 2, i % 2);
      const i64 place = (i64(token) * p.chunks.heads + head) * p.value_width + first_column + Fragment::column();
      if (token < run.end)
        p.out[place / 2] = H::to_pair(results.values[i / 2][i % 2], results.values[i / 2][i % 2 + 2]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) scan_chunks(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(kStages * sizeof(Stage) <= settings::kSharedBytes, "the launcher provides this much");
  Stage* ring = reinterpret_cast<Stage*>(memory);
  follow_previous_kernel();
  const Block block(p);
  if (!p.chunks.takes(block.run) || __ldcg(p.folded + block.state_column()) != block.run.position) return;
  for (int chunk = 0; chunk < kStages - 1; ++chunk) block.copy(ring[chunk], chunk);

  const bool has_columns = warp_uniform(block.first_column + Fragment::column() < p.value_width);
  float* own_column = p.states + (block.state_column() + Fragment::column()) * kKeyWidth;
  const float skip = p.skip[block.head];
  State state;
  state.each(own_column, [&](float& even, float& odd, const float2* place) {
    const float2 both = has_columns ? __ldcg(place) : float2{};
    even = both.x;
    odd = both.y;
  });

  const int length = block.run.end - block.run.start;
  for (int chunk = 0; chunk * kChunkTokens < length; ++chunk) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // all threads' copies of this chunk have landed, and every warp is done with the one before
    block.copy(ring[(chunk + kStages - 1) % kStages], chunk + kStages - 1);
    if (has_columns) block.store(state.advance(ring[chunk % kStages], skip), chunk);
  }

  if (has_columns) state.each(own_column, [](float even, float odd, float2* place) { *place = {even, odd}; });
  if (threadIdx.x < min(kColumns, p.value_width - block.first_column))
    p.folded[block.state_column() + threadIdx.x] = block.run.position + length;
}
