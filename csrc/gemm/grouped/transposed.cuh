// The grouped product with the weights transposed, as backward passes need it: a sum over their rows.
//
// An item's "slab" is then 128 of the weights' columns, and a stage holds 64 * kDepth of their rows. One word of a
// tile holds two neighbouring rows of four columns (c, c + 1, c + 8, c + 9). A lane loads the words whose rows the
// tensor cores expect in it, decodes them as the forward product does, and transposes 2 x 2 within its registers:
//
//   lane / 4   which of the warp's eight words of a row, and so which four of its 32 columns
//   lane % 4   rows 2 * (lane % 4) and the next, of every eight
//
// Row scales now lie along the sum. They go on the weights, divided by a `unit` that keeps those in range.
#pragma once

#include "gemm/grouped/consumer.cuh"

namespace grouped {

constexpr int kBf16UnitExponent = 40;

// bf16 has range to spare. For fp16 it is the power of two above the expert's largest row scale. A whole warp calls it.
template <typename C>
TM_DEVICE float find_unit(const Weights& weights, int expert) {
  if constexpr (C::F::H::kBf16) {
    return __int_as_float((127 + kBf16UnitExponent) << 23);
  } else {
    const float4* scales = reinterpret_cast<const float4*>(weights.row_scales(expert));
    float largest = 0.0f;
#pragma unroll 2
    for (int i = lane_id(); i < weights.rows / 4; i += 32) {
      const float4 four = __ldcg(scales + i);
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(four.x), fabsf(four.y))), fmaxf(fabsf(four.z), fabsf(four.w)));
    }
    const u32 exponent = __reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23;
    return __uint_as_float(min(exponent + 1, 253u) << 23);
  }
}

// Where a stage's tiles lie: [k tile or span][tile], for the slab's two k tiles.
template <typename C>
struct ColumnStage {
  static_assert(C::kDepth <= 2 && C::F::kSpanTiles <= 2, "a stage lies in 128 rows, and 128 columns hold whole groups");
  static constexpr int kTiles = 4 * C::kDepth;
  static constexpr int kSpans = 2 / C::F::kSpanTiles;
};

// One warp's copies of 128 columns.
template <typename C>
struct ColumnCopier {
  using F = typename C::F;
  static constexpr int kTiles = ColumnStage<C>::kTiles, kSpans = ColumnStage<C>::kSpans;

  const Weights& weights;
  const u8* base;
  u64 policy;
  int first_k_tile, slab;
  int row_tile = 0;  // of 64 rows
  bool exists;

  TM_DEVICE ColumnCopier(const Params& p, const Item& item, int slab, bool read_once)
      : weights(p.weights),
        base(p.weights.base(item.expert)),
        policy(cache_policy(read_once)),
        first_k_tile(2 * (item.slab + slab)),
        slab(slab),
        exists(slab < C::kSlabs && (item.slab + slab) * kSlabRows < C::outputs(p)) {}

  // kRuns runs of kTiles tiles, from a section that has a run of tiles for every kStep k tiles.
  template <int kRuns, int kStep, int kTileBytes>
  TM_DEVICE u32 copy_section(u8* shared, i64 section, Barrier& full) const {
    const u32 run = (row_tile / 2 * weights.stored_tiles() + first_k_tile) / kStep;
    const u8* first = base + section + (u64(run) * kSlabTiles + row_tile % 2 * 4) * kTileBytes;
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      copy_run<kTiles * kTileBytes>(shared + i * kTiles * kTileBytes, first + i * kSlabTiles * kTileBytes, full,
                                    policy);
    return kRuns * kTiles * kTileBytes;
  }

  // Returns the bytes on their way.
  TM_DEVICE u32 copy(StageWeights<C>& stage, Barrier& full, bool) const {
    if (!exists) return 0;
    constexpr int kRowScaleBytes = 4 * kTileRows * kTiles;
    copy_run<kRowScaleBytes>(stage.row_scales + slab * kSlabRows, base + weights.row_scales_offset + 4 * 64 * row_tile,
                             full, policy);
    return kRowScaleBytes + copy_section<2, 1, F::kTileCodeBytes>(stage.codes[slab][0][0], 0, full) +
           copy_section<kSpans, F::kSpanTiles, F::kTileScaleBytes>(stage.scales(slab), weights.scales_offset, full) +
           copy_section<kSpans, F::kSpanTiles, F::kTileZeroBytes>(stage.zeros(slab), weights.zeros_offset, full);
  }

  TM_DEVICE void advance_to(int tile) { row_tile = tile; }
};

// A word lies in one scale group.
template <typename F>
struct WordFormat : F {
  static constexpr int kTileGroups = 1;
  static constexpr bool kSharesGroups = false;
};

// A warp's 32 columns as the A operands of its two products, in the manner of `RowOperands`. A step has 16 rows.
template <typename C>
struct ColumnOperands {
  using F = typename C::F;
  using Word = HalfDecoderFor<WordFormat<F>, C::kUsesWgmma>;
  static constexpr int kTiles = ColumnStage<C>::kTiles;
  static constexpr int kUnitExponent = F::H::kBf16 ? kBf16UnitExponent : 0;
  static constexpr int kFetchSteps = C::kUsesWgmma ? C::kWgmmaSteps : 2;

  // A lane's share of eight rows.
  struct Eight {
    LaneCodes<WordFormat<F>> codes;  // as step 0
    LaneSide<WordFormat<F>> side;
    float2 row_scales;
  };

  struct Fetched {
    Eight eights[2 * kFetchSteps];
  };

  Fetched held;
  float inverse_unit;  // of what kUnitExponent leaves

  TM_DEVICE static Fetched fetch(const Consumer<C>& consumer, int step) {
    StageWeights<C>& stage = consumer.stage();
    const int lane = lane_id(), k_tile = consumer.warp / 2, word = consumer.warp % 2 * 2 + lane / 16;
    // A lane's words differ in their tile and quad from the first ones, which these point to.
    const int tile = lane % 2, quad = lane % 4 / 2;
    const int in_quad = 16 * (lane / 4 % 4) + (F::kPlanes == 1 ? 4 * word : 512 * (word / 2) + 8 * (word % 2));
    const int pair = (8 * (k_tile / F::kSpanTiles * kTiles + tile) + quad) * F::kTileGroups + word * F::kTileGroups / 4;
    const u8* first_tile = stage.codes[consumer.slab][0][0] + (k_tile * kTiles + tile) * F::kTileCodeBytes;
    const u8* codes = first_tile + 64 * quad + in_quad;
    const u8 *scales = stage.scales(consumer.slab) + 2 * F::kScaleBytes * pair,
             *zeros = stage.zeros(consumer.slab) + 2 * F::kZeroBytes * pair;
    const float2* row_scales = reinterpret_cast<const float2*>(stage.row_scales + consumer.slab * kSlabRows) + lane % 4;
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 2 * kFetchSteps; ++i) {
      const int eight = 2 * step + i, tiles = eight / 4 * 2, quads = eight % 4 * 2;
      const int pairs = (8 * tiles + quads) * F::kTileGroups;
      Eight& own = fetched.eights[i];
      if constexpr (F::kPlanes > 0) {
        const auto words = load_bytes<4 * F::kPlanes>(codes + tiles * F::kTileCodeBytes + 64 * quads);
        own.codes.planes[0].words[0] = words.words[0];
        own.codes.planes[0].words[1] = words.words[F::kPlanes - 1];
      }
      own.codes.load_step_beyond_planes(first_tile + tiles * F::kTileCodeBytes, 4 * (quad + quads) + lane / 4 % 4,
                                        word);
      own.side = {scales + 2 * F::kScaleBytes * pairs, zeros + 2 * F::kZeroBytes * pairs, 0};
      own.row_scales = row_scales[4 * eight];
    }
    return fetched;
  }

  TM_DEVICE void take(const Consumer<C>& consumer, const Fetched& fetched, int) {
    held = fetched;
    inverse_unit = F::H::kBf16 ? 1.0f : __uint_as_float((254u << 23) - __float_as_uint(consumer.unit));
  }

  TM_DEVICE void decode(Pair (*fragments)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Eight& eight = held.eights[step % kFetchSteps * 2 + i];
      Word word;
      word.codes = eight.codes;
      const float2 factors = {eight.row_scales.x * inverse_unit, eight.row_scales.y * inverse_unit};
      word.template take_scales_times<-kUnitExponent>(eight.side, factors);
      Pair pairs[4];
      word.decode(pairs, 0);
#pragma unroll
      for (int which = 0; which < 2; ++which)
        transpose_pairs(fragments[which] + 2 * i, pairs[2 * which], pairs[2 * which + 1]);
    }
    if constexpr (C::kUsesWgmma) pin(fragments[0]), pin(fragments[1]);
  }
};

}  // namespace grouped
