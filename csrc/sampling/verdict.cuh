// What both ways of verifying share.
#pragma once

#include "sampling/choosing.cuh"

struct Verdict {
  const i64* drafts;
  const int* verify_lens;  // or null
  int* num_accepted;
  i64* bonus;
  i64* tokens;
  int slots;

  TM_DEVICE i64 draft(int slot) const { return __ldcg(drafts + i64(blockIdx.x) * slots + slot); }

  TM_DEVICE int on_trial() const {
    return verify_lens ? max(1, min(__ldcg(verify_lens + blockIdx.x), slots + 1)) - 1 : slots;
  }

  TM_DEVICE void write(int accepted, i64 token) const {
    for (int slot = threadIdx.x; slot <= slots; slot += kThreads) {
      tokens[i64(blockIdx.x) * (slots + 1) + slot] = slot < accepted ? draft(slot) : slot == accepted ? token : -1;
    }
    if (threadIdx.x == 0) num_accepted[blockIdx.x] = accepted, bonus[blockIdx.x] = token;
  }
};
