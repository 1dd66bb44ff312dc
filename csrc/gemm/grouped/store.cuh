// The grouped product's epilogues. A lane holds four rows of the result for two tokens in every eight.
#pragma once

#include "gemm/grouped/consumer.cuh"

namespace grouped {

// A lane's rows are two pairs, which are neighbours unless the product is transposed.
template <typename C>
constexpr int kPairDistance = C::kTransposed ? 8 : 2;

template <typename C>
TM_DEVICE int first_row_in_item(const Consumer<C>& consumer) {
  const int quad = lane_id() / 4;
  return consumer.slab * kSlabRows + 32 * consumer.warp + (C::kTransposed ? quad / 4 * 16 + quad % 4 * 2 : 4 * quad);
}

// Transposed, two lanes trade a pair, so that each has four neighbours. Those of this lane start 6 after its first row.
TM_DEVICE bool takes_high_pairs() { return lane_id() / 4 % 2; }

TM_DEVICE uint2 four_neighbours(Pair low, Pair high) {
  const Pair traded = __shfl_xor_sync(kAllLanes, takes_high_pairs() ? low : high, 4);
  return {takes_high_pairs() ? traded : low, takes_high_pairs() ? high : traded};
}

// What turns a lane's sums into its rows' values.
template <typename C>
struct LaneRows {
  int row;
  bool exist;
  float factors[4];
  float biases[4] = {};

  TM_DEVICE explicit LaneRows(const Consumer<C>& consumer) {
    const int in_item = first_row_in_item(consumer);
    row = consumer.item.slab * kSlabRows + in_item;
    exist = row < C::outputs(consumer.p);
    const float unit = consumer.unit;
    const float4 scales = C::kTransposed ? float4{unit, unit, unit, unit}
                                         : *reinterpret_cast<const float4*>(consumer.stage().row_scales + in_item);
    factors[0] = C::Lane::sum_factor(scales.x), factors[1] = C::Lane::sum_factor(scales.y);
    factors[2] = C::Lane::sum_factor(scales.z), factors[3] = C::Lane::sum_factor(scales.w);
    if (exist && !C::kTransposed && !C::kSplit)
      consumer.p.weights.load_bias(biases, consumer.item.expert, row, C::E::kGated);
  }

  // Applies the factors now, so that something can be added to the sums.
  template <int kCount>
  TM_DEVICE void scale(float (&sums)[2][kCount]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      multiply_in_place(sums[i / kCount][i % kCount], factors[i / kCount * 2 + i % 4 / 2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = 1.0f;
  }

  template <int kCount>
  TM_DEVICE void values_of(float (&values)[4], const float (&sums)[2][kCount], int block, int j, float gain,
                           float token_scale = 1.0f) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = C::E::value(sums[i / 2][4 * block + 2 * (i % 2) + j], factors[i] * token_scale, biases[i], gain);
  }
};

template <typename C, int kTokens>
TM_DEVICE void store_floats(const Consumer<C>& consumer, const LaneRows<C>& rows, const Sums<kTokens>& sums) {
  using H = typename C::F::H;
  if (!C::kTransposed && !rows.exist) return;
  const int shift = C::kTransposed && takes_high_pairs() ? 6 : 0;
  const Output& output = consumer.p.output;
  const Column* columns = consumer.stage().columns + 2 * (lane_id() % 4);
  u8* first_row = reinterpret_cast<u8*>(output.data + C::E::column(rows.row) + shift);
  const float* token_scales = consumer.stage().token_scales + 2 * (lane_id() % 4);
  const u32 row_bytes = 2 * output.width;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const Column column = columns[i / 2 * 8 + i % 2];
    u16* target = reinterpret_cast<u16*>(first_row + u64(u32(column.target)) * row_bytes);
    float values[4];
    const float token_scale = C::F::kFolded ? token_scales[i / 2 * 8 + i % 2] : 1.0f;
    rows.values_of(values, sums, i / 2, i % 2, column.gain, token_scale);
    if constexpr (C::kTransposed) {
      const uint2 four = four_neighbours(H::to_pair(values[0], values[1]), H::to_pair(values[2], values[3]));
      if (rows.exist && column.target >= 0) *reinterpret_cast<uint2*>(target) = four;
    } else {
      C::E::store_4(output, target, values, column.target >= 0);
    }
  }
}

// The sums without gain, bias or activation, as the backward pass takes them.
template <typename C, int kTokens>
TM_DEVICE void keep_products(const Consumer<C>& consumer, const LaneRows<C>& rows, const Sums<kTokens>& sums) {
  using H = typename C::F::H;
  const Params& p = consumer.p;
  if (!p.kept || !rows.exist) return;
  const Column* columns = consumer.stage().columns + 2 * (lane_id() % 4);
  u8* first_row = reinterpret_cast<u8*>(p.kept + rows.row);
  const u32 row_bytes = 2 * p.weights.rows;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int target = columns[i / 2 * 8 + i % 2].target, at = i / 2 * 4 + i % 2;
    const uint2 products = {H::to_pair(sums[0][at] * rows.factors[0], sums[0][at + 2] * rows.factors[1]),
                            H::to_pair(sums[1][at] * rows.factors[2], sums[1][at + 2] * rows.factors[3])};
    if (target >= 0) *reinterpret_cast<uint2*>(first_row + u64(u32(target)) * row_bytes) = products;
  }
}

// Stores the activations as the next FP8 product reads them (see quantize_tokens.cu). A group of
// 128 is a whole item if the weights are gated and a slab if not, so its warps meet in shared memory.
template <typename C, int kTokens>
TM_DEVICE void store_quantized(const Consumer<C>& consumer, const LaneRows<C>& rows, const Sums<kTokens>& sums) {
  using E = typename C::E;
  static_assert(C::kSlabs == 2, "an item holds whole groups");
  constexpr int kOutputs = E::kGated ? 2 : 4, kGroups = E::kGated ? 1 : 2, kGroupWarps = 8 / kGroups;
  const Params& p = consumer.p;
  Exchange<C>& exchange = consumer.ring.exchange;
  const int lane = lane_id(), warp = 4 * consumer.slab + consumer.warp;

  Pair outputs[kTokens / 8][kOutputs];  // each for two tokens, rounded to 16 bits as on the other paths
#pragma unroll
  for (int block = 0; block < kTokens / 8; ++block) {
    float a[4], b[4];
    const Column* columns = consumer.stage().columns + 8 * block + 2 * (lane % 4);
    rows.values_of(a, sums, block, 0, columns[0].gain);
    rows.values_of(b, sums, block, 1, columns[1].gain);
    u32 largest = 0;  // magnitudes order as integers, with NaN on top
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const Pair pair = E::kGated ? E::H::to_pair(E::gated(p.output, a[2 * i % 4], a[2 * i % 4 + 1]),
                                                  E::gated(p.output, b[2 * i % 4], b[2 * i % 4 + 1]))
                                  : E::H::to_pair(E::ungated(a[i]), E::ungated(b[i]));
      outputs[block][i] = rows.exist ? pair : 0;
      largest = __vmaxu2(largest, outputs[block][i] & ~kSignBits);
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (lane < 4) reinterpret_cast<u32*>(exchange.largest[warp])[4 * block + lane] = largest;
  }
  sync_threads(Ring<C>::team_barrier(consumer.team, kExchangeBarrier),
               256);  // every warp's largest magnitudes are written

  const int groups = p.output.width / kTokenGroup, first_group = consumer.item.slab / (E::kGated ? 2 : 1);
  const int group = warp / kGroupWarps;
#pragma unroll
  for (int pass = 0; pass < ceil_div(kTokens, 32 * kGroupWarps); ++pass) {
    const int token = 32 * (pass * kGroupWarps + warp % kGroupWarps) + lane;
    if (token >= kTokens) break;
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kGroupWarps; ++i) largest = max(largest, u32(exchange.largest[group * kGroupWarps + i][token]));
    const float scale = token_scale(fabsf(E::H::to_float(largest, 0)));
    exchange.inverses[group][token] = inverse_of(scale);
    const int target = consumer.stage().columns[token].target;
    if (target >= 0 && first_group + group < groups)
      p.output.scales[i64(target) * groups + first_group + group] = scale;
  }
  sync_threads(Ring<C>::team_barrier(consumer.team, kExchangeBarrier), 256);  // the inverses are written

  const int column = E::column(rows.row);
  if (column >= p.output.width) return;
  // Columns c and c + 8 lie side by side. The two lanes that hold them trade, so each stores whole words of one token.
  constexpr int kPartner = 32 / kOutputs;
  const int mine = lane / kPartner % 2;
  u8* first_row = reinterpret_cast<u8*>(p.output.data) + fragment_place(column & ~8);
#pragma unroll
  for (int block = 0; block < kTokens / 8; ++block) {
    const int first = 8 * block + 2 * (lane % 4), target = consumer.stage().columns[first + mine].target;
    const float* inverses = exchange.inverses[group] + first;
    u32* row = reinterpret_cast<u32*>(first_row + u64(u32(target)) * u32(p.output.width));
#pragma unroll
    for (int i = 0; i < kOutputs; i += 2) {
      const auto value = [&](int j, int token) {
        return E::H::to_float(outputs[block][i + j], token) * inverses[token];
      };
      const u32 codes = to_e4m3(value(0, 0), value(1, 0), value(0, 1), value(1, 1));
      const u32 word = __byte_perm(codes, __shfl_xor_sync(kAllLanes, codes, kPartner), mine ? 0x3726 : 0x5140);
      if (target >= 0) row[i / 2] = word;
    }
  }
}

}  // namespace grouped
