// Maps a block of the forward kernel to its query tile and its split of the keys.
#pragma once

#include "attention/tile_scheduler.cuh"

// One tile of queries against one split of the keys. It converts to false if the block has no work.
struct SplitWorkTile : WorkTile {
  int split, splits;

  DEVICE explicit operator bool() const { return splits > 0; }
};

// The schedule for sequences of different lengths. XLA has computed each example's number of work tiles, which is its
// query tiles times its splits, and their running total. The grid is sized for the worst case, so the last blocks may
// find no work. All lanes of a warp must call this together.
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

DEVICE SplitWorkTile forward_work_tile(const Parameters& p, unsigned index) {
  if constexpr (Options::Storage::kVarlenSchedule) return varlen_work_tile(p, index);
  const unsigned splits = Tiles::kSplitKv ? p.splits : 1;
  return {work_tile_at</*kLastTileFirst=*/Options::kRight>(p, index / splits), int(index % splits), int(splits)};
}
