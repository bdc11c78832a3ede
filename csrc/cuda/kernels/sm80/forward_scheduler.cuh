// Maps a block of the forward kernel to its query tile and its split of the keys, and iterates over those keys.
#pragma once

#include "attention/chosen_keys.cuh"
#include "attention/varlen_scheduler.cuh"

DEVICE SplitWorkTile forward_work_tile(const Parameters& p, unsigned index) {
  if constexpr (Options::Storage::kVarlenSchedule) return varlen_work_tile(p, index);
  const unsigned splits = Tiles::kSplitKv ? p.splits : 1;
  return {work_tile_at</*kLastTileFirst=*/Options::kRight>(p, index / splits), int(index % splits), int(splits)};
}

DEVICE auto forward_key_iterator(const Parameters& p, const Mask& mask, WorkTile work) {
  if constexpr (Options::kChosenKeys) {
    return ChosenKeyIterator(p, mask, work);
  } else {
    return TileIterator<Along::kKeys>(mask, work.tile);
  }
}

// The keys of a tile from either of those iterators.
DEVICE ConsecutiveKeys keys_of(TileInfo tile, Range valid_keys) { return {tile.index * Tiles::kKeys, valid_keys}; }
DEVICE GatheredKeys keys_of(ChosenTile tile, Range) { return tile.keys; }
