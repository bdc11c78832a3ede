// Fixes the order in which blocks add to dQ, for `reproducible=True`.
#pragma once

#include "attention/tile_iterator.cuh"
#include "ptx/wait.cuh"

// Guards one tile of dQ, to which the key tiles add from the last to the first. Their blocks start in that same order
// (see `logical_block_id`), so a block waits only for one that is already running. Under a causal mask, it also means
// that no block waits for its first query tile. The counter holds 1 + the index of the key tile that added last.
class Semaphore {
 public:
  DEVICE Semaphore(const Parameters& p, int example, int head, int query_tile, int key_tile)
      : p_(p), example_(example), head_(head), query_tile_(query_tile), key_tile_(key_tile) {}

  // One warp calls `wait` and `signal`. A barrier must separate each call from other warps' additions to dQ.
  DEVICE void wait(const Mask& mask) const {
    TileIterator<Along::kKeys> later_tiles(mask, query_tile_);
    later_tiles.restrict_to({key_tile_ + 1, p_.tiles});
    const TileInfo previous = later_tiles.next(head_);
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
