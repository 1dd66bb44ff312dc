// The few-token product's store for an FP8 output, in the form that quantize_tokens.cu writes.
//
// A block holds only a part of a group of 128 outputs. So a cluster covers the group, and its blocks
// send their parts to the first one.
#pragma once

#include "common/cluster.cuh"
#include "gemm/few/store.cuh"

namespace few {

template <typename C>
struct alignas(16) GatheredGroup {
  using E = typename C::E;
  using H = typename E::H;

  // For each token, in fragment order. A word holds a 16-bit value, rounded as on the other paths.
  alignas(16) u32 values[C::kMaxTokens][kTokenGroup];
  Barrier arrived;

  // For the sums of weight rows `row` and `row + 1`.
  TM_DEVICE void send(const Output& output, int token, int row, float a, float b) {
    const Pair results = E::results_2(output, a, b);
    const int column = E::column(row) % kTokenGroup;
    send_to_first_block(&values[token][fragment_place(column)], results, arrived);
    if (!E::kGated) send_to_first_block(&values[token][fragment_place(column + 1)], results >> 16, arrived);
  }

  // A warp of the first block calls this once `arrived` has turned. Columns from `columns` on count as zero.
  TM_DEVICE void store(int token, int columns, u32* codes, float* scale) const {
    const uint4 words = 4 * lane_id() < columns ? reinterpret_cast<const uint4*>(values[token])[lane_id()] : uint4{};
    const float a = H::to_float(words.x, 0), b = H::to_float(words.y, 0);
    const float c = H::to_float(words.z, 0), d = H::to_float(words.w, 0);
    const u32 largest = __float_as_uint(larger(larger_magnitude(a, b), larger_magnitude(c, d)));
    const float step = token_scale(__uint_as_float(__reduce_max_sync(kAllLanes, largest))), inverse = inverse_of(step);
    codes[lane_id()] = to_e4m3(a * inverse, b * inverse, c * inverse, d * inverse);
    if (lane_id() == 0) *scale = step;
  }
};

template <typename C>
struct Store<C, Destination::fp8> {
  static constexpr bool kGated = C::E::kGated;
  static constexpr int kSharedBytes = sizeof(GatheredGroup<C>);
  static_assert(C::kCluster * C::kTiles * kTileRows == kTokenGroup * (1 + kGated), "a cluster covers a group");

  const u8* rings;
  GatheredGroup<C>& gathered;

  TM_DEVICE explicit Store(u8* rings)
      : rings(rings), gathered(*reinterpret_cast<GatheredGroup<C>*>(rings + blockDim.y * C::kRingBytes)) {
    if (threadIdx.x + threadIdx.y == 0) gathered.arrived.init(1);
    enter_cluster();
  }

  // A block past the rows is only there to complete the last cluster.
  TM_DEVICE bool takes_part(const Params& p, int tile) const { return kTileRows * tile < p.weights.rows; }

  TM_DEVICE void prepare(const Params&, const Job<C>&, int) const {}

  TM_DEVICE void fetch_residuals(const Params&, const Job<C>&, int) const {}

  TM_DEVICE void finish(const Params& p, const Job<C>& job, int row) const {
    wait_for_cluster();
    __syncthreads();  // every warp's partial sums are in its ring
    add_warps<C>(rings, row < p.weights.rows ? job.count : 0,
                 [&](int token, float a, float b, float) { gathered.send(p.output, token, row, a, b); });
    if (blockIdx.x % C::kCluster || threadIdx.y >= job.count) return;
    const u32 group = blockIdx.x / C::kCluster, groups = gridDim.x / C::kCluster;
    const int columns = min(kTokenGroup, (p.weights.rows >> kGated) - int(group) * kTokenGroup);
    if (threadIdx.x + threadIdx.y == 0) gathered.arrived.arrive_expecting(4 * columns * job.count);
    gathered.arrived.wait(0);
    for (int token = threadIdx.y; token < job.count; token += blockDim.y) {
      const u32 place = job.member(token) * groups + group;
      gathered.store(token, columns, reinterpret_cast<u32*>(p.output.data) + 32 * place, p.output.scales + place);
    }
  }
};

}  // namespace few
