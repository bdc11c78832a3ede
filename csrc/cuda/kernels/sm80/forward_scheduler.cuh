// Maps a block of the forward kernel to its query tile and its split of the keys.
#pragma once

#include "attention/varlen_scheduler.cuh"

DEVICE SplitWorkTile forward_work_tile(const Parameters& p, unsigned index) {
  if constexpr (Options::Storage::kVarlenSchedule) return varlen_work_tile(p, index);
  const unsigned splits = Tiles::kSplitKv ? p.splits : 1;
  return {work_tile_at</*kLastTileFirst=*/Options::kRight>(p, index / splits), int(index % splits), int(splits)};
}
