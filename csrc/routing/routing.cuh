// The caller's routing. A route is one (token, slot), numbered token * top_k + slot.
#pragma once

#include "common/numbers.cuh"

struct Routing {
  const void* ids;
  const void* weights;
  const int* expert_map;  // null if every expert is here
  int ids_are_64_bit;
  FloatType weights_type;
  int global_experts;  // the map's length, or `experts`
  int experts;
  int top_k;
  int routes;

  // Asks L2 for a route's id and weight. Unlike a load, this is safe while an earlier kernel may write them.
  TM_DEVICE void prefetch(int route) const {
    if (route >= routes) return;
    prefetch_line(static_cast<const u32*>(ids) + (u32(route) << ids_are_64_bit));
    if (weights) prefetch_line(static_cast<const u16*>(weights) + (u32(route) << (weights_type == FloatType::float32)));
  }

  // A route's id as its low and high words. It has no branch, so several loads can be in flight.
  TM_DEVICE uint2 load_id(int route) const {
    const u32* words = static_cast<const u32*>(ids) + (u32(route) << ids_are_64_bit);
    uint2 id = {~0u, 0};
    if (route < routes) id.x = __ldca(words);
    if (route < routes && ids_are_64_bit) id.y = __ldca(words + 1);
    return id;
  }

  // The local expert, or -1 if the route is skipped. Safe for any id and any map entry.
  TM_DEVICE int local_expert(uint2 id) const {
    u32 expert = id.y == 0 && id.x < global_experts ? id.x : ~0u;
    if (expert_map && expert != ~0u) expert = __ldca(expert_map + expert);
    return expert < experts ? int(expert) : -1;
  }

  TM_DEVICE int expert_of(int route) const { return local_expert(load_id(route)); }

  TM_DEVICE float gain_of(int route) const { return load_float(weights, route, weights_type); }
};
