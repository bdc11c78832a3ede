// Runs work items on a thread pool, and gives them scratch memory and a way to wait for each other.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <limits>
#include <mutex>

#include "cpu/call.h"

namespace jax_attn::cpu {

// A work item's temporary memory. Each thread reuses its allocations from call to call. Their sizes depend on the head
// dims and on the length of a list of chosen keys, and do not grow with the sequence lengths.
class Scratch {
 public:
  // The memory is uninitialised, aligned to a cache line, and valid until the work item ends.
  template <typename T = float>
  T* allocate(Index count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  void* allocate_bytes(std::size_t bytes);
  std::size_t allocated_ = 0;
};

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Item = std::function<void(Index, Scratch&)>;

  Workers(Index threads, Schedule schedule) : threads_(std::max<Index>(threads, 1)), schedule_(std::move(schedule)) {}

  // Returns how many threads are worth waking for work that takes as long as `cost` multiply-adds.
  Index threads_for(double cost) const;

  // Runs items 0 to `count` - 1 with denormals flushed to zero, and rethrows if one throws. Items start in order, so an
  // item may wait for an earlier one without deadlock.
  void run(Index count, double cost, const Item& item) const;

 private:
  Index threads_;
  Schedule schedule_;
};

// A counter of the steps that one work item has completed. Items that add to the same memory wait for each other's
// progress, which fixes the order of the sum however the threads are scheduled.
class Progress {
 public:
  void reach(Index step);
  void wait_for(Index step) const;
  void finish() { reach(kEnd); }
  void wait_until_finished() const { wait_for(kEnd); }

 private:
  static constexpr Index kEnd = std::numeric_limits<Index>::max();
  std::atomic<Index> step_ = 0;
  mutable std::mutex mutex_;
  mutable std::condition_variable advanced_;
};

// Marks a work item as finished when it leaves scope, even by an exception. Otherwise other items would wait for ever.
struct ProgressGuard {
  Progress* progress;

  ~ProgressGuard() {
    if (progress) progress->finish();
  }
};

}  // namespace jax_attn::cpu
