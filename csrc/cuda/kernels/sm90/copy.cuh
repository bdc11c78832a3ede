// Tiles between global and shared memory, by TMA; and from registers to shared memory, on their way out.
//
// A tensor map's box is one panel of its tile wide.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/pipeline.cuh"
#include "tile/fragment.cuh"

// The producer warp's means of filling tiles.
class Loader {
 public:
  DEVICE explicit Loader(Mbarrier& own) : own_(own) {}

  // Starts to fill `tile`, and has `full` wait for that. What lies beyond the array arrives as zeros.
  template <class Tile>
  static DEVICE void load(Tile tile, const TensorMap& map, Corner corner, Mbarrier& full) {
    if (!elected()) return;
    full.expect(Tile::kBytes);
    UNROLLED_FOR (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
      tma_load(tile.address(0, column), map, corner, column, full);
    }
  }

  // The same, with zeros also from row `length` to the array's `extent`. TMA knows no lengths, and 0 * NaN would poison
  // a product; so the one tile that a length cuts lands on a private barrier and is wiped before consumers hear of it.
  template <bool kHasLengths, class Tile>
  DEVICE void load_clean(Tile tile, const TensorMap& map, Corner corner, int length, int extent, Mbarrier& full) {
    const int rows = length - corner.row;
    if (!kHasLengths || rows >= Tile::kRows || length == extent) return load(tile, map, corner, full);

    load(tile, map, corner, own_);
    own_.arrive();
    own_.wait(parity_);
    parity_ ^= 1;
    _Pragma("unroll 1") for (int byte = rows * Tile::kSpan + 16 * lane_index(); byte < Tile::kPanelBytes; byte += 512) {
      UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; ++panel) {
        store_shared(tile.base + panel * Tile::kPanelBytes + byte, uint4{});
      }
    }
    fence_for_async_units();
  }

 private:
  Mbarrier& own_;
  unsigned parity_ = 0;
};

// Writes a warp's 16 rows to `tile`, in 16 bits or in 32, with no bank conflict either way.
template <class T, int kRows, int kColumns, int kWidestSpan, int kWidth>
DEVICE void store_fragment(SharedTile<T, kRows, kColumns, kWidestSpan> tile, const Fragment<16, kWidth>& fragment,
                           int first_row) {
  using Tile = decltype(tile);
  if constexpr (kSame<T, float>) {
    // A half-warp stores four rows at once. Those that the swizzle would put in the same banks take the two halves of
    // a panel in the opposite order.
    constexpr int kHalf = Tile::kPanelColumns / 2;
    static_assert(kHalf >= 8 && kWidth % Tile::kPanelColumns == 0);
    const bool swapped = lane_row() * Tile::kSpan / 128 % 2;
    const unsigned first = tile.address(first_row + lane_row(), lane_column() + swapped * kHalf);
    UNROLLED_FOR (int c = 0; c < fragment.kThreadColumns; c += 2) {
      UNROLLED_FOR (int r = 0; r < 2; ++r) {
        auto value = [&](int column) { return swapped ? fragment.at(r, column ^ kHalf / 4) : fragment.at(r, column); };
        store_shared_pair(Tile::step(first, 8 * r, fragment.column_step(c)), value(c), value(c + 1));
      }
    }
  } else {
    const unsigned first = tile.address(first_row + lane_index() % 16, lane_index() / 16 * 8);
    UNROLLED_FOR (int block = 0; block < kWidth / 16; ++block) {
      unsigned words[4];
      fragment.pack_block(words, 0, block);
      store_matrices(Tile::step(first, 0, 16 * block), words);
    }
  }
}

// Sends a warp's 16 rows to global memory through its own part of `tile`, so that it waits for no other warp. What
// would lie beyond the array is dropped, and `corner` is the whole tile's. The warp must `finish_reading` before it
// comes here again, or exits.
template <class Tile, int kWidth>
DEVICE void send_fragment(const TensorMap& map, Corner corner, Tile tile, const Fragment<16, kWidth>& fragment,
                          int first_row) {
  store_fragment(tile, fragment, first_row);
  fence_for_async_units();
  __syncwarp();
  corner.row += first_row;
  if (elected()) {
    UNROLLED_FOR (int column = 0; column < kWidth; column += Tile::kPanelColumns) {
      tma_write<Write::kStore>(map, corner, column, tile.address(first_row, column));
    }
    tma_commit();
  }
  __syncwarp();  // Or the compiler takes the caller's loop for divergent, and keeps its state in vector registers.
}
