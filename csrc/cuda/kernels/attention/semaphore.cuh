// The order in which blocks add to dQ, when that must be reproducible.
#pragma once

#include "attention/walk.cuh"
#include "ptx/wait.cuh"

// Key tiles add to one tile of dQ from the last to the first. That is also the order of their blocks' tickets, so a
// block waits only for one that is already running; and under a causal mask each finds its first query tile free.
// The tile's counter holds 1 + the key tile that added last.
class Semaphore {
 public:
  DEVICE Semaphore(const Parameters& p, int example, int head, int query_tile, int key_tile)
      : p_(p), example_(example), head_(head), query_tile_(query_tile), key_tile_(key_tile) {}

  // One warp calls each, with a barrier between it and the additions of any other warp.
  DEVICE void wait(const Mask& mask) const {
    Walk<Along::kKeys> later(mask, query_tile_);
    later.keep({key_tile_ + 1, p_.tiles});
    const Visit previous = later.next(head_);
    if (previous) wait_until_equal(counter(), previous.index + 1);
  }

  DEVICE void signal() const {
    __syncwarp();
    if (lane_index() == 0) store_release(counter(), key_tile_ + 1);
  }

 private:
  DEVICE int* counter() const {
    const int tile = (example_ * p_.heads + head_) * ceil_div(p_.queries, Tiles::kQueries) + query_tile_;
    return p_.semaphores + int64(tile) * kWordsPerCounter;
  }

  const Parameters& p_;
  const int example_, head_, query_tile_, key_tile_;
};
