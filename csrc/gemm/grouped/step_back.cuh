// The epilogue of the transposed down product, which takes the gradient back through the activation (gemm/slopes.cuh).
//
// The sums are first rounded to 16 bits, so that all widths share the rest of the code. That goes through the tokens in
// batches of 16, of which a lane has four. Each warp leaves its 32 columns' part of each gain's gradient.
//
// A lane copies its own kept products to shared memory, some batches ahead. With loads into registers, ptxas waits for
// the latest where it needs the oldest.
#pragma once

#include "gemm/grouped/store.cuh"

namespace grouped {

// A lane's two pairs of rows, for two tokens in every eight.
template <typename C>
struct RoundedSums {
  static constexpr int kEntries = C::kMaxTokens / 4;

  Pair pairs[kEntries][2];

  template <int kTokens>
  TM_DEVICE void take(const LaneRows<C>& rows, const Sums<kTokens>& sums) {
#pragma unroll
    for (int i = 0; i < 2 * kEntries; ++i) {
      const int entry = i / 2, which = i % 2, at = entry / 2 * 4 + entry % 2;
      const float factor = rows.factors[0];
      pairs[entry][which] =
          entry < kTokens / 4 ? C::F::H::to_pair(sums[which][at] * factor, sums[which][at + 2] * factor) : 0;
    }
  }

  // Registers have no index that a loop could advance.
  TM_DEVICE void drop_batch() {
#pragma unroll
    for (int i = 0; i < 2 * (kEntries - 4); ++i) pairs[i / 2][i % 2] = pairs[i / 2 + 4][i % 2];
  }
};

// Each of the four values is summed over the lanes with the same lane % 4. Lane l gets that of value l / 8.
TM_DEVICE float sum_over_quads(const float (&values)[4]) {
  const bool is_high = lane_id() & 16, is_odd = lane_id() & 8;
  float halves[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float given = is_high ? values[i] : values[i + 2], kept = is_high ? values[i + 2] : values[i];
    halves[i] = kept + __shfl_xor_sync(kAllLanes, given, 16);
  }
  const float sum = (is_odd ? halves[1] : halves[0]) + __shfl_xor_sync(kAllLanes, is_odd ? halves[0] : halves[1], 8);
  return sum + __shfl_xor_sync(kAllLanes, sum, 4);
}

// Keeps the compiler from working out what follows from it ahead of the product, which has no registers to hold that.
TM_DEVICE int from_here_on(int value) {
  work_out_now(value);
  return value;
}

// A lane's four neighbouring columns of an item.
template <typename C>
struct StepLane {
  using Step = ActivationStep<typename C::E>;
  static constexpr int kParts = Step::kParts;

  const Consumer<C>& consumer;
  const Params& p;
  const int column;
  const int thread = from_here_on(128 * consumer.slab + 32 * consumer.warp + lane_id());  // of the team's consumers
  const int first_token = 2 * (thread & 3);
  const bool exists = column < p.output.width;
  const int tokens_left = exists ? consumer.item.count - first_token : 0;
  const i64 first_place = i64(consumer.item.first + first_token) * p.output.width + column;

  TM_DEVICE explicit StepLane(const Consumer<C>& consumer)
      : consumer(consumer),
        p(consumer.p),
        column(consumer.item.slab * kSlabRows + first_row_in_item(consumer) + (takes_high_pairs() ? 6 : 0)) {}

  // From the lane's first.
  TM_DEVICE static int token_of(int batch, int i) { return 16 * batch + i / 2 * 8 + i % 2; }

  TM_DEVICE i64 place_of(int token) const { return first_place + u64(u32(token)) * u32(p.output.width); }

  TM_DEVICE void* held(int slot, int i) const { return &consumer.ring.kept.chunks[slot][i][thread]; }

  TM_DEVICE void fetch(int batch, int slot) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = token_of(batch, i);
      const u16* source = p.first.products + kParts * place_of(token);
      u16* target = static_cast<u16*>(held(slot, i));
      if (token >= tokens_left) continue;
      if (C::E::kGated) copy_16(target, source);
      else copy_4(target, source), copy_4(target + 2, source + 2);
    }
    commit_copies();
  }

  TM_DEVICE void fetch_first_batches() const {
#pragma unroll
    for (int batch = 0; batch < C::kKeptBatches; ++batch) fetch(batch, batch);
  }

  TM_DEVICE void take_batch(const Step& step, const RoundedSums<C>& rounded, int batch, int slot) const {
    const Item& item = consumer.item;
    typename Step::Inner inners[4];
    typename Step::Products kept[4];
    float gains[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 four = four_neighbours(rounded.pairs[i][0], rounded.pairs[i][1]);
      inners[i] = {{four.x, four.y}};
      kept[i] = *static_cast<const typename Step::Products*>(held(slot, i));
      gains[i] = consumer.stage().columns[first_token + token_of(batch, i)].gain;
    }
    fetch(batch + C::kKeptBatches, slot);

    typename Step::Results results[4];
    float of_gains[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      results[i] = step.run(kept[i], inners[i], gains[i]);
      of_gains[i] = exists ? results[i].of_gain : 0.0f;
    }
    const float part = sum_over_quads(of_gains);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = token_of(batch, i);
      const bool is_live = token < tokens_left;
      if (is_live) results[i].of_products.store(p.first.of_products + kParts * place_of(token));
      if (C::kAdapted && is_live && p.output.data) results[i].activations.store(p.output.data + place_of(token));
    }
    const int token = first_token + token_of(batch, lane_id() / 8);
    const i64 slab = i64(item.first + token) * ceil_div(p.output.width, kSlabRows) + item.slab + consumer.slab;
    if (token < item.count && !takes_high_pairs()) p.gain_parts[4 * slab + consumer.warp] = part;
  }

  TM_DEVICE void step_back(RoundedSums<C>& rounded) const {
    // In full it is slower. With the activations to store too, two batches can spill.
    constexpr int kUnrolled = C::kAdapted ? 1 : 2;
    const Step step(p.output, p.first, consumer.item.expert, exists ? column : 0);
#pragma unroll kUnrolled
    for (int batch = 0; batch < C::kMaxTokens / 16; ++batch) {
      if (16 * batch >= consumer.item.count) break;
      wait_for_copies<C::kKeptBatches - 1>();
      take_batch(step, rounded, batch, batch % C::kKeptBatches);
      rounded.drop_batch();
    }
  }

  static_assert(C::kMaxTokens % 16 == 0, "every batch is whole");
};

}  // namespace grouped
