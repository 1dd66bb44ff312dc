// The grouped product's epilogues. A lane holds four neighbouring rows of two tokens in every eight.
#pragma once

#include "grouped_consumer.cuh"

// What turns a lane's sums into its rows' values.
struct LaneRows {
  int row;
  bool exist;
  float factors[4];
  float biases[4] = {};

  TM_DEVICE explicit LaneRows(const Consumer& consumer) {
    const int in_item = consumer.slab * kSlabRows + 32 * consumer.warp + 4 * (lane_id() / 4);
    row = consumer.item.slab * kSlabRows + in_item;
    exist = row < consumer.p.weights.rows;
    const float4 scales = *reinterpret_cast<const float4*>(consumer.stage().row_scales + in_item);
    factors[0] = sum_factor(scales.x), factors[1] = sum_factor(scales.y);
    factors[2] = sum_factor(scales.z), factors[3] = sum_factor(scales.w);
    if (exist) consumer.p.weights.load_bias(biases, consumer.item.expert, row, kGated);
  }

  template <int kTokens>
  TM_DEVICE void values_of(float (&values)[4], const Sums<kTokens>& sums, int block, int j) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = fmaf(sums[i / 2][4 * block + 2 * (i % 2) + j], factors[i], biases[i]);
  }
};

template <int kTokens>
TM_DEVICE void store_floats(const Consumer& consumer, const Sums<kTokens>& sums) {
  const LaneRows rows(consumer);
  if (!rows.exist) return;
  const Output& output = consumer.p.output;
  const Column* columns = consumer.stage().columns + 2 * (lane_id() % 4);
  u8* first_row = reinterpret_cast<u8*>(output.column(rows.row));
  const u32 row_bytes = 2 * output.width;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const Column column = columns[i / 2 * 8 + i % 2];
    float values[4];
    rows.values_of<kTokens>(values, sums, i / 2, i % 2);
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] *= kActivation == Activation::none ? column.gain : 1.0f;
    output.store_4(reinterpret_cast<u16*>(first_row + u64(u32(column.target)) * row_bytes), values, column.target >= 0);
  }
}

#if TM_FP8
// Stores the activations as the next FP8 product reads them (see quantize_tokens.cu). A group of
// 128 is a whole item if the weights are gated and a slab if not, so its warps meet in shared memory.
template <int kTokens>
TM_DEVICE void store_quantized(const Consumer& consumer, const Sums<kTokens>& sums) {
  static_assert(kSlabs == 2, "an item holds whole groups");
  constexpr int kOutputs = kGated ? 2 : 4, kGroups = kGated ? 1 : 2, kGroupWarps = 8 / kGroups;
  const Params& p = consumer.p;
  const LaneRows rows(consumer);
  Exchange& exchange = consumer.ring.exchange;
  const int lane = lane_id(), warp = 4 * consumer.slab + consumer.warp;

  Pair outputs[kTokens / 8][kOutputs];  // each for two tokens, rounded to 16 bits as on the other paths
#pragma unroll
  for (int block = 0; block < kTokens / 8; ++block) {
    float a[4], b[4];
    rows.values_of<kTokens>(a, sums, block, 0);
    rows.values_of<kTokens>(b, sums, block, 1);
    u32 largest = 0;  // magnitudes order as integers, with NaN on top
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const Pair pair =
          kGated ? to_pair(p.output.gate(a[2 * i % 4], a[2 * i % 4 + 1]), p.output.gate(b[2 * i % 4], b[2 * i % 4 + 1]))
                 : to_pair(Output::ungated(a[i]), Output::ungated(b[i]));
      outputs[block][i] = rows.exist ? pair : 0;
      largest = __vmaxu2(largest, outputs[block][i] & ~kSignBits);
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (lane < 4) reinterpret_cast<u32*>(exchange.largest[warp])[4 * block + lane] = largest;
  }
  sync_threads(team_barrier(consumer.team, kExchangeBarrier), 256);  // every warp's largest magnitudes are written

  const int thread = 32 * warp + lane, group = thread / 128, token = thread % 128;
  const int groups = p.output.width / kTokenGroup, first_group = consumer.item.slab / (kGated ? 2 : 1);
  if (group < kGroups && token < kTokens) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kGroupWarps; ++i) largest = max(largest, u32(exchange.largest[group * kGroupWarps + i][token]));
    const float scale = token_scale(fabsf(to_float(largest, 0)));
    exchange.inverses[group][token] = inverse_of(scale);
    const int target = consumer.stage().columns[token].target;
    if (target >= 0 && first_group + group < groups)
      p.output_scales[i64(target) * groups + first_group + group] = scale;
  }
  sync_threads(team_barrier(consumer.team, kExchangeBarrier), 256);  // the inverses are written

  const int column = kGated ? rows.row / 2 : rows.row;
  if (column >= p.output.width) return;
  // Columns c and c + 8 lie side by side. The two lanes that hold them trade, so each stores whole words of one token.
  constexpr int kPartner = 32 / kOutputs;
  const int mine = lane / kPartner % 2;
  u8* first_row = reinterpret_cast<u8*>(p.output.data) + fragment_place(column & ~8);
#pragma unroll
  for (int block = 0; block < kTokens / 8; ++block) {
    const int first = 8 * block + 2 * (lane % 4), target = consumer.stage().columns[first + mine].target;
    const float* inverses = exchange.inverses[warp / kGroupWarps] + first;
    u32* row = reinterpret_cast<u32*>(first_row + u64(u32(target)) * u32(p.output.width));
#pragma unroll
    for (int i = 0; i < kOutputs; i += 2) {
      const auto value = [&](int j, int token) { return to_float(outputs[block][i + j], token) * inverses[token]; };
      const u32 codes = to_e4m3(value(0, 0), value(1, 0), value(0, 1), value(1, 1));
      const u32 word = __byte_perm(codes, __shfl_xor_sync(kAllLanes, codes, kPartner), mine ? 0x3726 : 0x5140);
      if (target >= 0) row[i / 2] = word;
    }
  }
}
#endif
