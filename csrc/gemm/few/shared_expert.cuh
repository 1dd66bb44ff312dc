// An unquantized shared expert for one token, within the routed experts' two launches. See few_tokens.cu.
//
// In the up product it has blocks of its own, each with 16 rows. In the down product every warp adds its
// share of the expert's K to its own partial sums. Both ask L2 for their weights while the previous kernel runs.
#pragma once

#include "gemm/few/store.cuh"

namespace few {

// A quad's two rows. The warps take turns along K, with columns in the order of floats/product.cuh.
template <typename H>
struct FloatRows {
  static constexpr int kSteps = 2, kPiece = 32 * kSteps;

  const u16* rows[2];
  int columns;

  TM_DEVICE static int first_column() { return warp_in_block() * kPiece; }
  TM_DEVICE static int round_columns() { return blockDim.y * blockDim.z * kPiece; }

  TM_DEVICE void prefetch() const {
    for (int column = first_column() + threadIdx.x % 4 * round_columns(); column < columns;
         column += 4 * round_columns())
      prefetch_line(rows[0] + column), prefetch_line(rows[1] + column);
  }

  TM_DEVICE void multiply(float (&sums)[4], const u16* token) const {
#pragma unroll 1
    for (int first = first_column(); first < columns; first += round_columns()) {
      uint4 top[kSteps], bottom[kSteps], x[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int column = first + 32 * step + threadIdx.x % 4 * 8;
        const bool exists = column < columns;
        top[step] = exists ? load_16_once(rows[0] + column) : uint4{};
        bottom[step] = exists ? load_16_once(rows[1] + column) : uint4{};
        x[step] = exists ? __ldcg(reinterpret_cast<const uint4*>(token + column)) : uint4{};
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        H::mma(sums, {top[step].x, bottom[step].x, top[step].y, bottom[step].y}, x[step].x, x[step].y);
        H::mma(sums, {top[step].z, bottom[step].z, top[step].w, bottom[step].w}, x[step].z, x[step].w);
      }
    }
  }
};

// The block after the last tile has the weigher for its rows.
template <typename C>
TM_DEVICE void run_shared_up(const Params& p, u8* rings) {
  using E = typename C::E;
  static_assert(C::kTiles == 1 && C::kMaxTokens == 1, "a quad has two rows of one token");
  const SharedExpert& shared = p.shared;
  const int tile = blockIdx.y * (gridDim.x - shared.first_block) + blockIdx.x - shared.first_block;
  const int tiles = ceil_div(shared.width, E::column(kTileRows)), quad = threadIdx.x / 4;
  const bool weighs = tile == tiles && shared.weigher;
  if (tile >= tiles && !weighs) return follow_previous_kernel();
  const auto column_of = [&](int pair) { return E::column(kTileRows * tile + 2 * pair); };
  const auto row_of = [&](const u16* matrix, int row) {
    return weighs ? shared.weigher : matrix + i64(min(row, shared.width - 1)) * shared.hidden;
  };
  const int column = column_of(quad);
  const FloatRows<typename E::H> rows = {
      {row_of(E::kGated ? shared.gate : shared.up, column), row_of(shared.up, column + !E::kGated)}, shared.hidden};
  rows.prefetch();
  follow_previous_kernel();

  float sums[4] = {};
  rows.multiply(sums, reinterpret_cast<const u16*>(p.x.data));
  float2* own = reinterpret_cast<float2*>(rings + threadIdx.y * C::kRingBytes);
  if (threadIdx.x % 4 == 0) own[quad] = {sums[0], sums[2]};
  __syncthreads();  // every warp's partial sums are in its ring
  const int pair = threadIdx.x % 8;
  add_warps<C>(rings, 1, [&](int, float a, float b, float) {
    if (weighs && pair == 0) *shared.gain = sigmoid(a);
    if (!weighs && column_of(pair) < shared.width) E::store_2(p.output, shared.inner + column_of(pair), a, b);
  });
}

// A warp's share of the shared expert's down product, for its block's tile.
template <typename C, bool kExists = C::kShared && C::kRole == Role::down>
struct SharedDown {
  float2 values = {};

  TM_DEVICE static FloatRows<typename C::E::H> rows_of(const Params& p, int tile) {
    static_assert(C::kTiles == 1 && C::kMaxTokens == 1, "a quad has two rows of one token");
    const int row = min(first_row(tile, threadIdx.x / 4), p.shared.hidden - 2);
    const u16* first = p.shared.down + i64(row) * p.shared.width;
    return {{first, first + p.shared.width}, p.shared.width};
  }

  TM_DEVICE SharedDown(const Params& p, int tile) { rows_of(p, tile).prefetch(); }

  // After the wait for the up product.
  TM_DEVICE void multiply(const Params& p, int tile) {
    const float gain = p.shared.weigher ? __ldcg(p.shared.gain) : 1.0f;
    float sums[4] = {};
    rows_of(p, tile).multiply(sums, p.shared.inner);
    values = {sums[0] * gain * p.shared.scale, sums[2] * gain * p.shared.scale};
  }

  TM_DEVICE void add_to(u8* ring) const {
    __syncwarp();  // the warp's own partial sums are written
    if (threadIdx.x % 4) return;
    float2& sums = reinterpret_cast<float2*>(ring)[threadIdx.x / 4];
    sums = {sums.x + values.x, sums.y + values.y};
  }
};

template <typename C>
struct SharedDown<C, false> {
  TM_DEVICE SharedDown(const Params&, int) {}
  TM_DEVICE void multiply(const Params&, int) {}
  TM_DEVICE void add_to(u8*) const {}
};

}  // namespace few
