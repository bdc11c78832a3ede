// Runs work items on a thread pool, and gives them what they need to cooperate: scratch memory and an order.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <limits>
#include <mutex>

#include "cpu/call.h"

namespace jax_attn::cpu {

// A work item's temporary memory. Each thread keeps its blocks from call to call; their sizes are bounded by the head
// dims, whatever the lengths.
class Scratch {
 public:
  // Uninitialised, aligned to a cache line, and valid until the item ends.
  template <typename T = float>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t bytes);
  std::size_t taken_ = 0;
};

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Item = std::function<void(Index, Scratch&)>;

  Workers(Index threads, Schedule schedule) : threads_(std::max<Index>(threads, 1)), schedule_(std::move(schedule)) {}

  // How many threads are worth waking for work that takes about this many multiply-adds, or as long.
  Index threads_for(double cost) const;

  // Runs items 0 to `count` - 1, and rethrows if one throws. Items start in order, so one may wait for an earlier one.
  // Denormals are flushed to zero meanwhile.
  void run(Index count, double cost, const Item& item) const;

 private:
  Index threads_;
  Schedule schedule_;
};

// How far one item has come. Items that add to the same memory wait for each other's progress, which fixes the order of
// the sum whatever the threads do.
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

// Finishes an item's progress, if it has any. It does so also when the item throws, or others would wait for ever.
struct Finishing {
  Progress* progress;

  ~Finishing() {
    if (progress) progress->finish();
  }
};

}  // namespace jax_attn::cpu
