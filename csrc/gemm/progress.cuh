// Counters by which a kernel starts on the finished parts of a grouped product that still runs.
//
// Dependent launch starts a kernel only once every block of the one before it has begun, and a product never waits for
// what follows it. So a reader waits only for blocks that are running. sort_routes.cu clears the counters.
#pragma once

#include "common/ptx.cuh"

constexpr int kMaxSections = 32;

// A whole warp says that it has stored its part of so many items.
TM_DEVICE void report_items(int* counter, int items) {
  __syncwarp();  // the release covers the other lanes' stores too
  if (elect_one()) add_releasing(counter, items);
}

// What was stored before those reports can then be read.
TM_DEVICE void await_reports(const int* counter, int reports) {
  while (load_acquiring(counter) < reports) __nanosleep(100);
}
