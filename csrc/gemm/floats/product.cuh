// A block's product of 16 unquantized rows with a few tokens, straight from memory into tensor-core operands.
//
// The warps take turns along K, a piece of 128 columns each. A lane reads eight neighbouring columns of two
// rows and of one token. That is not the order in which the tensor cores count columns, but both operands
// share it, so the sum is the same.
#pragma once

#include "gemm/fusion.cuh"

namespace floats {

constexpr int kRows = 16;
constexpr int kSteps = 4;  // of 32 columns, in a piece
constexpr int kPiece = 32 * kSteps;
constexpr int kMaxWarps = 16;

struct Matrix {
  const u8* data;    // contiguous rows
  const void* bias;  // or null
  FloatType bias_type;
  int rows;
};

struct Input {
  const u16* data;
  i64 row_stride;
  int tokens, columns;
  int early;  // the matrix, its bias and the norm's weight may be read while the previous kernel runs
  Norm norm;
};

// Eight columns of a row of the matrix. Float32 is split into two 16-bit terms.
template <typename H, bool kWide>
struct Columns {
  static constexpr int kTerms = 1 + kWide;
  uint4 words[kTerms];

  TM_DEVICE Pair pair(int index, int term) const {
    const u32* own = &words[0].x;
    if (!kWide) return own[index];
    const float a = __uint_as_float(own[2 * index]), b = __uint_as_float(own[2 * index + 1]);
    const Pair high = H::to_pair(a, b);
    return term == 0 ? high : H::to_pair(a - H::to_float(high, 0), b - H::to_float(high, 1));
  }

  // Multiplies them by the norm's weight.
  TM_DEVICE void weigh(uint4 gains) {
    u32* own = &words[0].x;
#pragma unroll
    for (int i = 0; i < 4 * kTerms; ++i) {
      if (kWide) own[i] = __float_as_uint(__uint_as_float(own[i]) * H::to_float((&gains.x)[i / 2], i % 2));
      else own[i] = H::mul(own[i], (&gains.x)[i]);
      work_out_now(own[i]);
    }
  }
};

// `Settings` is `FloatSettings` of _cuda/gemm/few_floats.py. With kWeighsRows the norm's weight goes on the rows
// instead of the tokens, which frees its registers before the wait.
template <typename Settings, int kSteps = floats::kSteps, bool kWeighsRows = false>
struct Product {
  static constexpr int kPiece = 32 * kSteps;
  static constexpr bool kHasOneRound = kSteps > floats::kSteps;  // the launcher then provides the warps for all of K
  using H = Half<Settings::kDtype>;
  using Weights = Columns<H, Settings::kWide>;
  static constexpr int kTokenBlocks = Settings::kMaxTokens / 8;
  static constexpr int kElementBytes = 2 * Weights::kTerms;
  static constexpr bool kNormed = Settings::kNormed;
  static_assert(!kNormed || H::kBf16, "x * weight could overflow");

  struct Shared {
    float sums[kMaxWarps][Settings::kMaxTokens][kRows];
    float squares[kMaxWarps][Settings::kMaxTokens];
  };

  const Input& x;
  Shared& shared;
  int first_token, count;
  const u8* rows[2];
  Weights weights[kSteps][2];
  uint4 gains[kSteps];
  float bias;

  TM_DEVICE Product(const Input& x, Shared& shared, int token_block)
      : x(x),
        shared(shared),
        first_token(token_block * Settings::kMaxTokens),
        count(min(Settings::kMaxTokens, x.tokens - first_token)) {}

  TM_DEVICE static int first_column() { return threadIdx.x / 32 * kPiece + lane_id() % 4 * 8; }
  TM_DEVICE static int round_columns() { return blockDim.x / 32 * kPiece; }

  TM_DEVICE const u16* token_row(int token) const { return x.data + (first_token + token) * x.row_stride; }

  TM_DEVICE void prefetch(int column) const {
    column += lane_id() % 4 * (kPiece / 4 - 8);  // a quad's lanes take the piece's steps
    if (column < x.columns)
      prefetch_line(rows[0] + column * kElementBytes), prefetch_line(rows[1] + column * kElementBytes);
  }

  TM_DEVICE void load_weights(int column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step, column += 32) {
      const bool exists = column < x.columns;
#pragma unroll
      for (int i = 0; i < 2 * Weights::kTerms; ++i) {
        const u8* source = rows[i % 2] + column * kElementBytes + i / 2 * 16;
        weights[step][i % 2].words[i / 2] = exists ? load_16_once(source) : uint4{};
      }
      if (kNormed) gains[step] = exists ? __ldca(reinterpret_cast<const uint4*>(x.norm.weight + column)) : uint4{};
    }
#pragma unroll
    for (int i = 0; kNormed && kWeighsRows && i < 2 * kSteps; ++i) weights[i / 2][i % 2].weigh(gains[i / 2]);
  }

  // Starts on a tile, of which a quad has these two rows. The first tile of a kernel waits for the previous kernel.
  template <typename Fetch>
  TM_DEVICE void begin(const u8* top, const u8* bottom, bool waits, Fetch fetch_constants) {
    rows[0] = top;
    rows[1] = bottom;
    if (waits && !x.early) prefetch(first_column()), follow_previous_kernel();
    load_weights(first_column());
    if (!kHasOneRound) prefetch(first_column() + round_columns());
    fetch_constants();
    if (waits && x.early) follow_previous_kernel();
  }

  TM_DEVICE void begin(const Matrix& matrix, int tile, bool waits) {
    const auto row = [&](int index) { return min(kRows * tile + index, matrix.rows - 1); };
    const auto start = [&](int index) { return matrix.data + i64(row(index)) * x.columns * kElementBytes; };
    begin(start(lane_id() / 4), start(8 + lane_id() / 4), waits,
          [&] { bias = load_float(matrix.bias, row(threadIdx.x % kRows), matrix.bias_type); });
  }

  // Leaves each warp's partial sums in shared memory.
  TM_DEVICE void multiply() {
    float sums[kTokenBlocks][4] = {};
    Squares squares[kTokenBlocks];
    for (int column = first_column();;) {
      uint4 tokens[kSteps][kTokenBlocks];
#pragma unroll
      for (int i = 0; i < kSteps * kTokenBlocks; ++i) {
        const int step = i / kTokenBlocks, block = i % kTokenBlocks, token = 8 * block + lane_id() / 4;
        const bool exists = token < count && column + 32 * step < x.columns;
        tokens[step][block] =
            exists ? __ldca(reinterpret_cast<const uint4*>(token_row(token) + column) + 4 * step) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kSteps * kTokenBlocks; ++i) {
        const int step = i / kTokenBlocks, block = i % kTokenBlocks;
        multiply_step(sums[block], squares[block], step, tokens[step][block]);
      }
      column += round_columns();
      if (kHasOneRound || column - lane_id() % 4 * 8 >= x.columns) break;
      load_weights(column);
      prefetch(column + round_columns());
    }
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shared.sums[warp][8 * block + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = sums[block][i];
      if (kNormed) squares[block].write(shared.squares[warp] + 8 * block);
    }
    __syncthreads();  // every warp's sums are written
  }

  TM_DEVICE void multiply_step(float (&sums)[4], Squares& squares, int step, uint4 words) const {
    Pair token[4] = {words.x, words.y, words.z, words.w};
    if constexpr (kNormed) {
      squares.template add<H>(token);
      if (!kWeighsRows) weigh<H>(token, {gains[step].x, gains[step].y, gains[step].z, gains[step].w});
    }
    const Weights &top = weights[step][0], &bottom = weights[step][1];
#pragma unroll
    for (int term = 0; term < Weights::kTerms; ++term) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Pair fragment[4] = {top.pair(i, term), bottom.pair(i, term), top.pair(i + 1, term),
                                  bottom.pair(i + 1, term)};
        H::mma(sums, fragment, token[i], token[i + 1]);
      }
    }
  }

  // These come after `multiply`.

  template <typename Part>
  TM_DEVICE static float sum_over_warps(Part part) {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      if (warp == kMaxWarps / 2 && blockDim.x <= 32 * warp) break;
      sum += 32 * warp < blockDim.x ? part(warp) : 0.0f;
    }
    return sum;
  }

  TM_DEVICE float norm_factor(int token) const {
    return x.norm.factor(sum_over_warps([&](int warp) { return shared.squares[warp][token]; }));
  }

  TM_DEVICE float value(int token, int row, float row_bias) const {
    const float sum = sum_over_warps([&](int warp) { return shared.sums[warp][token][row]; });
    return fmaf(sum, kNormed ? norm_factor(token) : 1.0f, row_bias);
  }

  // Calls visit(token, value) for row threadIdx.x % kRows.
  template <typename Visit>
  TM_DEVICE void each_value(Visit visit) const {
    for (int token = threadIdx.x / kRows; token < count; token += blockDim.x / kRows)
      visit(token, value(token, threadIdx.x % kRows, bias));
  }
};

}  // namespace floats
