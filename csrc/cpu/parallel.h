// Loops over torch's OpenMP threads, and the way out of a call that runs out of memory.
//
// OpenMP's threads spin while they wait for each other. Where other processes keep the cores busy, one of them is
// mostly off its core, and each loop then takes a time slice of the scheduler. A library cannot change how they wait.
// So the calling thread works alone for a while, and the others fall asleep, once they lose more time than they save.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <vector>

#include "vectors.h"

// What each exported function returns. An exception that reached Python's frames would abort the process.
enum Status : int { kDone = 0, kOutOfMemory = 1 };

namespace {

i64 now_ns() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

// The time that other threads have lately saved the calling one.
class Savings {
 public:
  bool are_threads_worth_it(i64 now) const { return now >= alone_until; }

  void add(i64 saved_ns, i64 now) {
    balance_ns = std::min(balance_ns + saved_ns, kMostNs);
    if (balance_ns >= 0) return;
    alone_until = now + std::min(-balance_ns * kAloneFactor, kLongestAloneNs);
    balance_ns = 0;
  }

 private:
  static constexpr i64 kMostNs = 20'000'000;  // a few time slices, so that one stall changes nothing
  static constexpr i64 kAloneFactor = 32;     // so trying the threads again costs about 3% of the time
  static constexpr i64 kLongestAloneNs = 500'000'000;

  i64 balance_ns = kMostNs;
  i64 alone_until = 0;
};

thread_local Savings savings;

// A run of neighbouring items, on a cache line of its own.
struct alignas(64) Share {
  std::atomic<i64> next;
  i64 end;
};

// Calls body(item, thread) for each item below `count`, where thread < threads. A thread goes through a share of its
// own, so that it reads memory in one stream, and then helps with the others'.
template <typename Body>
void parallel_for(i64 count, i64 threads, const Body& body) {
  const i64 start = now_ns();
  if (threads == 1 || count == 1 || !savings.are_threads_worth_it(start)) {
    for (i64 item = 0; item < count; ++item) body(item, 0);
    return;
  }
  std::vector<Share> shares(std::min(threads, count));
  const i64 share_count = shares.size();
  for (i64 i = 0; i < share_count; ++i) {
    shares[i].next = count * i / share_count;
    shares[i].end = count * (i + 1) / share_count;
  }
  std::atomic<i64> next_thread = 0, busy_ns = 0;
  std::atomic<bool> is_out_of_memory = false;
#pragma omp parallel num_threads(threads)
  {
    const i64 own_start = now_ns(), thread = next_thread++;
    try {
      for (i64 turn = 0; turn < share_count; ++turn) {
        Share& share = shares[(thread + turn) % share_count];
        while (share.next < share.end) {  // reading first leaves a finished share's line unwritten
          if (const i64 item = share.next++; item < share.end) body(item, thread);
        }
      }
    } catch (const std::bad_alloc&) {  // no exception may leave an OpenMP region
      is_out_of_memory = true;
    }
    busy_ns += now_ns() - own_start;
  }
  const i64 end = now_ns();
  savings.add(busy_ns - (end - start), end);
  if (is_out_of_memory) throw std::bad_alloc();
}

template <typename Work>
Status status_of(const Work& work) {
  try {
    work();
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return kDone;
}

}  // namespace
