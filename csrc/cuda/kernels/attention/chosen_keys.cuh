// Sparse attention: iterates over one query's list of keys, which jax_attn/_problem/sparse.py defines.
//
// An entry of the list fills `p.block_size` consecutive places with a key each, and a tile's columns are Tiles::kKeys
// consecutive places. Its rows are heads of that one query, so they all see the same keys. The masks are therefore
// applied to the list, before any key is loaded.
#pragma once

#include "attention/kv_cache.cuh"
#include "attention/tile_iterator.cuh"
#include "attention/tile_scheduler.cuh"

static_assert(!Options::kChosenKeys || Tiles::kKeys <= 32, "Each lane holds one of a tile's keys.");

// The keys of a tile of places. All lanes of a warp must call `at` together.
struct GatheredKeys {
  int lane_key;  // The key in this lane's place, or -1 if the place is empty or its key is hidden.

  DEVICE TileKey at(int place) const {
    const int key = __shfl_sync(kFullWarpMask, lane_key, place);
    return {unsigned(key), key >= 0};
  }
};

struct ChosenTile : TileInfo {
  GatheredKeys keys;
};

// The first of a block's heads, and their key head.
struct BlockHeads {
  int first, key_head;

  DEVICE BlockHeads(const Parameters& p, WorkTile work)
      : first(work.head * Tiles::kPackedHeads), key_head(unsigned(first) / p.group_size) {}
};

// Like TileIterator, but for the list of the query `work.tile`. It skips the tiles that have no visible key.
class ChosenKeyIterator {
 public:
  DEVICE ChosenKeyIterator(const Parameters& p, const Mask& mask, WorkTile work)
      : p_(p),
        entries_(row_pointer(p.indices, p.indices_examples[work.example], BlockHeads(p, work).key_head, work.tile)),
        visible_(mask.for_query(work.tile)),
        tiles_{0, ceil_div(p.places, Tiles::kKeys)} {
    prefetch_entry();
  }

  // Before the first `next`: restricts the iteration to one of several equal splits.
  DEVICE void restrict_to_split(int split, int splits) {
    tiles_ = tiles_.part(split, splits);
    prefetch_entry();
  }

  DEVICE ChosenTile next(int /*head*/ = 0) {
    while (!tiles_.empty()) {
      // In 64 bits no entry overflows, and one that is out of range names only keys that are out of range.
      const int64 key = int64(entry_) * p_.block_size + lane_place() % p_.block_size;
      const bool is_visible = lane_has_place() && visible_.contains(key);
      const int index = tiles_.begin++;
      prefetch_entry();
      if (const unsigned bits = __ballot_sync(kFullWarpMask, is_visible)) {
        return {{index, true, bits != kFullWarpMask >> (32 - kLanes), bits}, {is_visible ? int(key) : -1}};
      }
    }
    return {{-1, false, false}, {-1}};
  }

 private:
  static constexpr int kLanes = Tiles::kKeys < 32 ? Tiles::kKeys : 32;

  DEVICE unsigned lane_place() const { return tiles_.begin * Tiles::kKeys + lane_index(); }
  DEVICE bool lane_has_place() const { return lane_index() < kLanes && lane_place() < p_.places; }

  // The load stays in flight while the kernel works on the tile before.
  DEVICE void prefetch_entry() {
    entry_ = predicated_load<4>(lane_has_place(), entries_ + lane_place() / p_.block_size);
  }

  const Parameters& p_;
  const int* const entries_;
  const VisibleKeys visible_;
  Range tiles_;  // Those that are still to come.
  int entry_;    // The entry that fills this lane's place in the first of them.
};
