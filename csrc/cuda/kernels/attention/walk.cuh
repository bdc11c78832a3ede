// The tiles that a block visits: those of one row or one column of tiles that the mask leaves anything of.
#pragma once

#include "attention/mask.cuh"

// A tile of Tiles::kQueries x Tiles::kKeys scores. Only an edge tile needs masking.
struct Visit {
  int index;    // Along the walk.
  bool exists;  // False once the walk is over.
  bool edge;

  DEVICE explicit operator bool() const { return exists; }
};

// How many of a head's queries a tile holds. Where packed heads leave some of its rows over, those hold one more.
constexpr int kTilePositions = Tiles::kQueries / Tiles::kPackedHeads;

DEVICE Range query_tile_range(int tile) {
  return {tile * kTilePositions, tile * kTilePositions + ceil_div(Tiles::kQueries, Tiles::kPackedHeads)};
}
DEVICE Range key_tile_range(int tile) { return {tile * Tiles::kKeys, (tile + 1) * Tiles::kKeys}; }

enum class Along { kKeys, kQueries };

// Goes upwards, with the other axis fixed. Whole warps call it, and every warp that walks gets the same answers.
template <Along kAlong>
class Walk {
  static constexpr bool kAlongKeys = kAlong == Along::kKeys;

 public:
  DEVICE Walk(const Mask& mask, int fixed_tile) : mask_(mask), fixed_(fixed_tile) {
    constexpr int kSize = kAlongKeys ? Tiles::kKeys : Tiles::kQueries;
    const Range span =
        kAlongKeys ? mask.keys_seen_by(query_tile_range(fixed_tile)) : mask.queries_seeing(key_tile_range(fixed_tile));
    tiles_ = span.empty() ? Range{0, 0} : Range{int(unsigned(span.begin) / kSize), ceil_div(span.end, kSize)};
    rewind();
  }

  // Narrows the walk, before it begins, to the tiles within `range`, or to one of several equal splits.
  DEVICE void keep(Range range) {
    tiles_ = {max(tiles_.begin, range.begin), min(tiles_.end, range.end)};
    rewind();
  }

  DEVICE void keep_split(int split, int splits) {
    const int size = ceil_div(tiles_.end - tiles_.begin, splits);
    keep({tiles_.begin + split * size, tiles_.begin + (split + 1) * size});
  }

  DEVICE void rewind() {
    unseen_ = tiles_.begin;
    pending_ = 0;
  }

  DEVICE Visit next(int head) {
    if constexpr (!Mask::kIsData) {
      const int index = unseen_++;
      return {index, index < tiles_.end, is_cut(index)};
    } else {
      // Each lane looks up one tile, so that 32 empty ones are passed for one round trip to memory.
      while (pending_ == 0) {
        if (unseen_ >= tiles_.end) return {-1, false, false};
        const int mine = unseen_ + lane_index();
        Coverage coverage = Coverage::kEmpty;
        if (mine < tiles_.end) coverage = mask_.coverage_by_data(head, query_tile(mine), key_tile(mine));
        pending_ = __ballot_sync(kAllLanes, coverage != Coverage::kEmpty);
        partial_ = __ballot_sync(kAllLanes, coverage == Coverage::kPartial);
        unseen_ += 32;
      }
      const int lane = __ffs(pending_) - 1;
      pending_ &= pending_ - 1;
      const int index = unseen_ - 32 + lane;
      return {index, true, (partial_ >> lane & 1) || is_cut(index)};
    }
  }

 private:
  DEVICE int query_tile(int index) const { return kAlongKeys ? fixed_ : index; }
  DEVICE int key_tile(int index) const { return kAlongKeys ? index : fixed_; }
  DEVICE bool is_cut(int index) const {
    return mask_.cuts(query_tile_range(query_tile(index)), key_tile_range(key_tile(index)));
  }

  const Mask mask_;
  const int fixed_;
  Range tiles_;
  int unseen_;                      // The first tile that has not been looked up.
  unsigned pending_, partial_ = 0;  // A bit for each of the 32 tiles before it.
};

// The backward pass's walk: down one column of tiles, for each of several query heads, one after another.
class GroupWalk {
 public:
  struct Step : Visit {
    int head;
  };

  DEVICE GroupWalk(const Mask& mask, int key_tile, Range heads) : walk_(mask, key_tile), heads_(heads) {}

  DEVICE Step next() {
    while (true) {
      const Visit visit = walk_.next(heads_.begin);
      if (visit || heads_.begin + 1 >= heads_.end) return {visit, heads_.begin};
      ++heads_.begin;
      walk_.rewind();
    }
  }

 private:
  Walk<Along::kQueries> walk_;
  Range heads_;
};

// Calls `body` with the visit's edge flag as a compile-time constant, so that full tiles run no masking code.
template <class Body>
DEVICE void with_edge_flag(Visit visit, Body body) {
  if (visit.edge) {
    body(Flag<true>{});
  } else {
    body(Flag<false>{});
  }
}
