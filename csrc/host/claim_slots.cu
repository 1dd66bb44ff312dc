// Finds a call's experts in the cache, and gives slots to the missing ones that are used more than those held.
//
// One block does it all. _cpu/expert_cache.py has the policy in plain words, and gives the same integers.
//
// The call owns the cache from here to release_slots.cu. One that finds it owned, by another stream or thread, neither
// waits nor touches it: all its experts come from host memory.
#include "host/moves.cuh"
#include "routing/routing.cuh"

struct Params {
  Routing routing;
  int* holders;  // [slots]: each one's expert, or -1
  int* counts;   // [experts]
  int* lock;
  int* slot_of;  // [experts]: where this call finds each, or -1 for its place in the call's own copy
  Move* moves;
  int* move_count;
  int* has_lock;
  int slots;
  int tokens;
  int gathers;  // held experts are moved too, into the call's own copy
};

constexpr int kOne = 1 << 16;  // what a call adds to the count of an expert that all its tokens use
constexpr int kDecay = 43;     // of 1024 in each call: a half-life of 16
constexpr int kEmpty = -1, kInUse = 0x7fffffff;

struct Shared {
  int* flags;  // whether we own the cache; the number of moves
  int* uses;   // by expert, as are the next two
  int* counts;
  int* slot_of;
  int* worth;    // by slot: its expert's count, kEmpty or kInUse
  int* victims;  // the slots, the least worth first

  TM_DEVICE Shared(int* words, int experts, int slots)
      : flags(words),
        uses(flags + 2),
        counts(uses + experts),
        slot_of(counts + experts),
        worth(slot_of + experts),
        victims(worth + slots) {}

  TM_DEVICE bool is_missing(int expert) const { return uses[expert] && slot_of[expert] < 0; }
};

TM_DEVICE void update_counts(const Params& p, const Shared& s) {
  for (int expert = threadIdx.x; expert < p.routing.experts; expert += blockDim.x) {
    const u32 old = __ldcg(p.counts + expert);
    const int share = i64(min(s.uses[expert], p.tokens)) * kOne / p.tokens;
    s.counts[expert] = p.counts[expert] = old - (old * kDecay >> 10) + share;
  }
}

TM_DEVICE void find_held(const Params& p, const Shared& s) {
  for (int slot = threadIdx.x; slot < p.slots; slot += blockDim.x) {
    const u32 expert = __ldcg(p.holders + slot);
    const bool is_held = expert < p.routing.experts;
    if (is_held) s.slot_of[expert] = slot;
    s.worth[slot] = is_held ? int(expert) : kEmpty;  // the expert, until the counts are known
  }
}

TM_DEVICE void rank_slots(const Params& p, const Shared& s) {
  for (int slot = threadIdx.x; slot < p.slots; slot += blockDim.x) {
    if (const int expert = s.worth[slot]; expert != kEmpty) s.worth[slot] = s.uses[expert] ? kInUse : s.counts[expert];
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < p.slots; slot += blockDim.x) {
    int rank = 0;
    for (int other = 0; other < p.slots; ++other) rank += s.worth[other] < s.worth[slot] + i64(other < slot);
    s.victims[rank] = slot;
  }
  __syncthreads();
}

// The n-th most used of the missing experts takes the n-th victim, if it is worth more.
TM_DEVICE int slot_for(const Params& p, const Shared& s, int expert) {
  int rank = 0;
  for (int other = 0; other < p.routing.experts; ++other)
    rank += s.is_missing(other) && s.counts[other] + (other < expert) > s.counts[expert];
  return rank < p.slots && s.worth[s.victims[rank]] < s.counts[expert] ? s.victims[rank] : -1;
}

extern "C" __global__ void __launch_bounds__(1024) claim_slots(const __grid_constant__ Params p) {
  extern __shared__ int words[];
  const int experts = p.routing.experts;
  const Shared s(words, experts, p.slots);
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) s.uses[expert] = 0, s.slot_of[expert] = -1;
  __syncthreads();
  follow_previous_kernel();
  if (threadIdx.x == blockDim.x - 1) {
    s.flags[0] = *p.has_lock = atomicExch(p.lock, 1) == 0;
    s.flags[1] = 0;
    __threadfence();  // with the barrier below, the block sees all that the last owner wrote
  }
  for (int route = threadIdx.x; route < p.routing.routes; route += blockDim.x) {
    if (const int expert = p.routing.expert_of(route); expert >= 0) atomicAdd(s.uses + expert, 1);
  }
  __syncthreads();

  const bool has_lock = s.flags[0];
  if (has_lock) update_counts(p, s), find_held(p, s);
  __syncthreads();
  bool lacks_one = false;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) lacks_one |= s.is_missing(expert);
  if (__syncthreads_or(has_lock && lacks_one)) rank_slots(p, s);

  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int slot = s.slot_of[expert];
    const bool is_missing = s.is_missing(expert);
    if (is_missing && has_lock) slot = slot_for(p, s, expert);
    if (is_missing && slot >= 0) p.holders[slot] = expert;
    p.slot_of[expert] = slot;
    if (is_missing || (p.gathers && s.uses[expert])) p.moves[atomicAdd(s.flags + 1, 1)] = {expert, slot, !is_missing};
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.move_count = s.flags[1];
}
