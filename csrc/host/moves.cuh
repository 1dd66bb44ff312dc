// What one call does about its experts. claim_slots.cu decides it, and fetch_experts.cu carries it out.
#pragma once

#include "common/ptx.cuh"

struct Move {
  int expert;
  int slot;     // in the cache, or -1
  int is_held;  // the slot has it already; otherwise it comes from host memory
};
