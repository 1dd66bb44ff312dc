// Calls of the exported functions, one after another with no Python between them. See _cpu/recording.py.
#pragma once

#include "parallel.h"

// As in _cpu/calls.py. Each such function takes one to three structs, and then the threads.
struct Recorded {
  void (*function)();
  const void* structs[3];  // the rest are null

  Status run(int threads) const {
    using Struct = const void*;
    const auto [a, b, c] = structs;
    if (!b) return reinterpret_cast<Status (*)(Struct, int)>(function)(a, threads);
    if (!c) return reinterpret_cast<Status (*)(Struct, Struct, int)>(function)(a, b, threads);
    return reinterpret_cast<Status (*)(Struct, Struct, Struct, int)>(function)(a, b, c, threads);
  }
};
