// Iterates over one row or one column of tiles of the score matrix, skipping those that are fully masked.
#pragma once

#include "attention/mask.cuh"

// One tile of Tiles::kQueries x Tiles::kKeys scores.
struct TileInfo {
  int index;                     // Along the axis of iteration.
  bool is_valid;                 // False past the last tile.
  bool is_edge;                  // Partly masked. Only such tiles run masking code.
  unsigned visible_columns = 0;  // Only in sparse attention: one bit for each column, which holds for all rows.

  DEVICE explicit operator bool() const { return is_valid; }
};

DEVICE Range query_tile_range(int tile) {
  return {tile * kPositionsPerTile, tile * kPositionsPerTile + ceil_div(Tiles::kQueries, Tiles::kPackedHeads)};
}
DEVICE Range key_tile_range(int tile) { return {tile * Tiles::kKeys, (tile + 1) * Tiles::kKeys}; }

enum class Along { kKeys, kQueries };

// Yields tiles in increasing order along one axis, with the other axis fixed. All lanes of a warp must call it
// together. Warps that iterate separately, such as a producer and its consumers, get the same sequence.
template <Along kAlong>
class TileIterator {
  static constexpr bool kAlongKeys = kAlong == Along::kKeys;

 public:
  DEVICE TileIterator(const Mask& mask, int fixed_tile) : mask_(mask), fixed_tile_(fixed_tile) {
    constexpr int kSize = kAlongKeys ? Tiles::kKeys : Tiles::kQueries;
    const Range tokens =
        kAlongKeys ? mask.keys_seen_by(query_tile_range(fixed_tile)) : mask.queries_seeing(key_tile_range(fixed_tile));
    tiles_ = tokens.empty() ? Range{0, 0} : Range{int(unsigned(tokens.begin) / kSize), ceil_div(tokens.end, kSize)};
    if constexpr (Options::kSegments) {
      if (!tokens.empty()) restrict_to(mask.tiles_sharing_segments(fixed_tile, !kAlongKeys));
    }
    reset();
  }

  // Before the first `next`: restricts the iteration to the tiles in `range`, or to one of several equal splits.
  DEVICE void restrict_to(Range range) {
    tiles_ = {max(tiles_.begin, range.begin), min(tiles_.end, range.end)};
    reset();
  }

  DEVICE void restrict_to_split(int split, int splits) {
    tiles_ = tiles_.part(split, splits);
    reset();
  }

  DEVICE void reset() {
    next_tile_ = tiles_.begin;
    pending_bits_ = 0;
  }

  DEVICE TileInfo next(int head) {
    if constexpr (!Mask::kIsDataDependent) {
      const int index = next_tile_++;
      return {index, index < tiles_.end, needs_masking(index)};
    } else {
      // Each lane classifies one tile, so one round trip to memory can skip 32 empty tiles.
      while (pending_bits_ == 0) {
        if (next_tile_ >= tiles_.end) return {-1, false, false};
        const int lane_tile = next_tile_ + lane_index();
        Coverage coverage = Coverage::kEmpty;
        if (lane_tile < tiles_.end) coverage = mask_.look_up_coverage(head, query_tile(lane_tile), key_tile(lane_tile));
        pending_bits_ = __ballot_sync(kFullWarpMask, coverage != Coverage::kEmpty);
        partial_bits_ = __ballot_sync(kFullWarpMask, coverage == Coverage::kPartial);
        next_tile_ += 32;
      }
      const int lane = __ffs(pending_bits_) - 1;
      pending_bits_ &= pending_bits_ - 1;
      const int index = next_tile_ - 32 + lane;
      return {index, true, (partial_bits_ >> lane & 1) || needs_masking(index)};
    }
  }

 private:
  DEVICE int query_tile(int index) const { return kAlongKeys ? fixed_tile_ : index; }
  DEVICE int key_tile(int index) const { return kAlongKeys ? index : fixed_tile_; }
  DEVICE bool needs_masking(int index) const {
    return mask_.needs_masking(query_tile_range(query_tile(index)), key_tile_range(key_tile(index)));
  }

  const Mask mask_;
  const int fixed_tile_;
  Range tiles_;
  int next_tile_;  // The first tile that has not been classified yet.
  // One bit for each of the 32 tiles before next_tile_: whether it is still to be yielded, and whether it is partly
  // masked.
  unsigned pending_bits_, partial_bits_ = 0;
};

// The backward pass's iterator: over the query tiles that see one key tile, for each query head of a GQA group in turn.
class GroupTileIterator {
 public:
  struct Step : TileInfo {
    int head;
  };

  DEVICE GroupTileIterator(const Mask& mask, int key_tile, Range heads) : iterator_(mask, key_tile), heads_(heads) {}

  DEVICE Step next() {
    while (true) {
      const TileInfo tile_info = iterator_.next(heads_.begin);
      if (tile_info || heads_.begin + 1 >= heads_.end) return {tile_info, heads_.begin};
      ++heads_.begin;
      iterator_.reset();
    }
  }

 private:
  TileIterator<Along::kQueries> iterator_;
  Range heads_;
};

// Calls `body` with `is_edge` as a compile-time constant, so that full tiles run no masking code.
template <class Body>
DEVICE void dispatch_on_edge(TileInfo tile_info, Body body) {
  if (tile_info.is_edge) {
    body(BoolConstant<true>{});
  } else {
    body(BoolConstant<false>{});
  }
}
