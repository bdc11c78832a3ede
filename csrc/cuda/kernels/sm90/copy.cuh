// TMA loads and stores of tiles, and the stores from registers to shared memory that precede a TMA store.
//
// A tensor map's box is as wide as one panel of its SharedTile.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/pipeline.cuh"
#include "tile/fragment.cuh"

// A warp writes zeros to these rows of `tile`, and makes them visible to wgmma.
template <class Tile>
DEVICE void clear_rows(Tile tile, Range rows) {
  _Pragma("unroll 1") for (int byte = rows.begin * Tile::kSwizzleBytes + 16 * lane_index();
                           byte < rows.end * Tile::kSwizzleBytes; byte += 512) {
    UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; ++panel) {
      store_shared(tile.base + panel * Tile::kPanelBytes + byte, uint4{});
    }
  }
  fence_proxy_async_shared();
}

// One thread starts to load a box into each panel of `tile`. `first_row` must be a multiple of 8, the swizzle's period.
template <class Tile, class Coord>
DEVICE void tma_load_panels(Tile tile, int first_row, const TensorMap& map, Coord coord, Mbarrier& full) {
  UNROLLED_FOR (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
    tma_load(tile.address(0, column) + first_row * Tile::kSwizzleBytes, map, coord, column, full);
  }
}

// Loads tiles by TMA. Only the producer warp uses it.
class TmaLoader {
 public:
  DEVICE explicit TmaLoader(Mbarrier& private_barrier) : private_barrier_(private_barrier) {}

  // Starts to fill `tile`, and adds its bytes to the barrier `full`. Rows beyond the array are zero-filled. The map's
  // boxes may be kRowsLeftOver rows shorter than the tile.
  template <int kRowsLeftOver = 0, class Tile, class Coord>
  static DEVICE void load(Tile tile, const TensorMap& map, Coord coord, Mbarrier& full) {
    if (!elect_one()) return;
    full.expect_tx((Tile::kRows - kRowsLeftOver) * Tile::kRowBytes);
    tma_load_panels(tile, 0, map, coord, full);
  }

  // Like `load`, but also zero-fills the rows from `length` to the array's `extent`, where a NaN would give 0 * NaN in
  // a GEMM. TMA cannot do that. So the one tile that straddles `length` is loaded on a private barrier, and this warp
  // clears its padding before it signals the consumers.
  template <bool kHasLengths, class Tile, class Coord>
  DEVICE void load_zero_padded(Tile tile, const TensorMap& map, Coord coord, int length, int extent, Mbarrier& full) {
    const int rows = length - coord.row;
    if (!kHasLengths || rows >= Tile::kRows || length == extent) return load(tile, map, coord, full);

    load(tile, map, coord, private_barrier_);
    wait_for_private_loads();
    clear_rows(tile, {rows, Tile::kRows});
  }

  DEVICE Mbarrier& private_barrier() const { return private_barrier_; }

  DEVICE void wait_for_private_loads() {
    private_barrier_.arrive();
    private_barrier_.wait(parity_);
    parity_ ^= 1;
  }

 private:
  Mbarrier& private_barrier_;
  unsigned parity_ = 0;
};

// Stores a warp's 16 rows to `tile`, as 16-bit or 32-bit elements, without bank conflicts.
template <class T, int kRows, int kColumns, int kMaxSwizzleBytes, int kWidth>
DEVICE void store_fragment(SharedTile<T, kRows, kColumns, kMaxSwizzleBytes> tile, const Fragment<16, kWidth>& fragment,
                           int first_row) {
  using Tile = decltype(tile);
  if constexpr (kIsSame<T, float>) {
    // A half-warp stores four rows at once. Rows that the swizzle would map to the same banks write the two halves of a
    // panel in opposite orders.
    constexpr int kHalf = Tile::kPanelColumns / 2;
    static_assert(kHalf >= 8 && kWidth % Tile::kPanelColumns == 0);
    const bool swapped = lane_row() * Tile::kSwizzleBytes / 128 % 2;
    const unsigned first = tile.address(first_row + lane_row(), lane_column() + swapped * kHalf);
    UNROLLED_FOR (int c = 0; c < fragment.kThreadColumns; c += 2) {
      UNROLLED_FOR (int r = 0; r < 2; ++r) {
        auto value = [&](int column) { return swapped ? fragment.at(r, column ^ kHalf / 4) : fragment.at(r, column); };
        store_shared_pair(Tile::advance(first, 8 * r, fragment.column_offset(c)), value(c), value(c + 1));
      }
    }
  } else {
    const unsigned first = tile.address(first_row + lane_index() % 16, lane_index() / 16 * 8);
    UNROLLED_FOR (int block = 0; block < kWidth / 16; ++block) {
      unsigned words[4];
      fragment.pack_block(words, 0, block);
      stmatrix(Tile::advance(first, 0, 16 * block), words);
    }
  }
}

// Stores a warp's 16 rows to global memory by TMA, staged in the warp's own rows of `tile`, so it waits for no other
// warp. `coord` is that of the whole tile, and rows beyond the array are dropped. The warp must call `tma_store_wait`
// before it calls this again or exits.
template <class Tile, int kWidth>
DEVICE void tma_store_fragment(const TensorMap& map, TileCoord coord, Tile tile, const Fragment<16, kWidth>& fragment,
                               int first_row) {
  store_fragment(tile, fragment, first_row);
  fence_proxy_async_shared();
  __syncwarp();
  coord.row += first_row;
  if (elect_one()) {
    UNROLLED_FOR (int column = 0; column < kWidth; column += Tile::kPanelColumns) {
      tma_store<TmaStoreOp::kCopy>(map, coord, column, tile.address(first_row, column));
    }
    tma_store_commit();
  }
  // Without this, the compiler assumes that the caller's loop diverges, and keeps its state out of uniform registers.
  __syncwarp();
}
