// Tiles between global and shared memory, by TMA; and from registers to shared memory, on their way out.
//
// Every tensor map has the axes (column, row, head, example), and a box that is one panel of its tile wide.
#pragma once

#include "fragment.cuh"
#include "sm90_pipeline.cuh"

// Where a tile begins in a query-like or key-like array.
struct Corner {
  int example, head, row;
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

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
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.address(0, column)),
          "l"(&map), "r"(column), "r"(corner.row), "r"(corner.head), "r"(corner.example), "r"(full.address())
          : "memory");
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
        asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(tile.base + panel * Tile::kPanelBytes + byte)
                     : "memory");
      }
    }
    fence_for_async_units();
  }

 private:
  Mbarrier& own_;
  unsigned parity_ = 0;
};

// Writes a warp's 16 rows to `tile`, in 16 bits or in 32, with no bank conflict either way. The first column is at the
// start of a panel, or the fragment lies within one.
template <class T, int kRows, int kColumns, int kWidestSpan, int kWidth>
DEVICE void store_fragment(SharedTile<T, kRows, kColumns, kWidestSpan> tile, const Fragment<16, kWidth>& fragment,
                           int first_row, int first_column) {
  using Tile = decltype(tile);
  if constexpr (kSame<T, float>) {
    // A half-warp stores four rows at once. Those that the swizzle would put in the same banks take the two halves of
    // a panel in the opposite order.
    constexpr int kHalf = Tile::kPanelColumns / 2;
    static_assert(kHalf >= 8 && kWidth % Tile::kPanelColumns == 0);
    const bool swapped = lane_row() * Tile::kSpan / 128 % 2;
    const unsigned first = tile.address(first_row + lane_row(), first_column + lane_column() + swapped * kHalf);
    UNROLLED_FOR (int c = 0; c < fragment.kThreadColumns; c += 2) {
      UNROLLED_FOR (int r = 0; r < 2; ++r) {
        auto value = [&](int column) { return swapped ? fragment.at(r, column ^ kHalf / 4) : fragment.at(r, column); };
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(Tile::step(first, 8 * r, fragment.column_step(c))),
                     "f"(value(c)), "f"(value(c + 1))
                     : "memory");
      }
    }
  } else {
    const unsigned first = tile.address(first_row + lane_index() % 16, first_column + lane_index() / 16 * 8);
    UNROLLED_FOR (int block = 0; block < kWidth / 16; ++block) {
      unsigned words[4];
      fragment.pack_block(words, 0, block);
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(Tile::step(first, 0, 16 * block)),
          "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
          : "memory");
    }
  }
}

enum class Write { kStore, kAdd };

// One thread starts to write a box from each panel of these columns of `tile`, beginning at `first_row`. What would lie
// beyond the array is dropped. `corner` is the whole tile's.
template <Write kWrite, int kWidth, class Tile>
DEVICE void start_write(const TensorMap& map, Corner corner, Tile tile, int first_row, int first_column) {
  UNROLLED_FOR (int step = 0; step < kWidth; step += Tile::kPanelColumns) {
#define BULK_WRITE(instruction)                                                                               \
  asm volatile(instruction ".bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map), "r"(first_column + step), \
               "r"(corner.row + first_row), "r"(corner.head), "r"(corner.example),                            \
               "r"(tile.address(first_row, first_column + step))                                              \
               : "memory")
    if constexpr (kWrite == Write::kStore) BULK_WRITE("cp.async.bulk.tensor.4d.global.shared::cta");
    if constexpr (kWrite == Write::kAdd) BULK_WRITE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile");
#undef BULK_WRITE
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until the warp's writes have read shared memory, or until they have reached global memory.
DEVICE void finish_reading() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}
DEVICE void finish_writing() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Sends a warp's 16 rows to global memory through its own part of `tile`, so that it waits for no other warp. It must
// `finish_reading` before it comes here again, or exits.
template <class Tile, int kWidth>
DEVICE void send_fragment(const TensorMap& map, Corner corner, Tile tile, const Fragment<16, kWidth>& fragment,
                          int first_row, int first_column) {
  store_fragment(tile, fragment, first_row, first_column);
  fence_for_async_units();
  __syncwarp();
  if (elected()) start_write<Write::kStore, kWidth>(map, corner, tile, first_row, first_column);
  __syncwarp();  // Or the compiler takes the caller's loop for divergent, and keeps its state in vector registers.
}
