// The forward kernels' work list for a paged KV cache, which jax_attn/_backends/cuda/kv_cache.py builds.
#pragma once

#include "attention/tile_scheduler.cuh"

// One tile of queries against one split of the keys. It converts to false if there is no work.
struct SplitWorkTile : WorkTile {
  int split, splits;

  DEVICE explicit operator bool() const { return splits > 0; }
};

// The schedule for sequences of different lengths. XLA has computed each example's number of work tiles, which is its
// query tiles times its splits, and their running total. `p.work_tiles` is the worst case, so the last indices may
// have no work. All lanes of a warp must call this together.
DEVICE SplitWorkTile varlen_work_tile(const Parameters& p, unsigned index) {
  const int head = pop_coordinate(index, p.scheduled_heads), number = index;
  int example = 0;
  for (int first = 0; first < p.examples; first += 32) {
    const int each = first + lane_index();
    example += __popc(__ballot_sync(kFullWarpMask, each < p.examples && p.work_tile_ends[each] <= number));
  }
  if (example == p.examples) return {};
  const int splits = p.example_splits[example], from_end = p.work_tile_ends[example] - 1 - number;
  return {{example, head, from_end / splits}, from_end % splits, splits};
}

// How many indices have work.
DEVICE unsigned varlen_work_tiles(const Parameters& p) {
  return min(unsigned(p.work_tile_ends[p.examples - 1] * p.scheduled_heads), p.work_tiles);
}
