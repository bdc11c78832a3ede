// Asynchronous copies from global to shared memory, by all the threads of a block.
#pragma once

#include "attention/arrays.cuh"
#include "tile/shared_tile.cuh"

// Starts to fill `tile`. Row i comes from `source(i)`, which has kWidth elements. Rows from `rows` on and columns from
// kWidth on become zeros and are never read, so whatever lies beyond a length stays out of every product.
template <int kWidth, class Tile, class Source>
DEVICE void start_copy(Tile tile, int rows, Source source) {
  constexpr int kChunk = 16 / sizeof(Element), kThreadsPerRow = Tile::kSpan / 16;
  constexpr int kRowsPerPass = Tiles::kThreads / kThreadsPerRow;
  static_assert(kWidth % kChunk == 0);

  const unsigned thread = thread_index();
  const int first_row = thread / kThreadsPerRow, first_column = thread % kThreadsPerRow * kChunk;
  const unsigned first = tile.address(first_row, first_column);
  UNROLLED_FOR (int row = 0; row < Tile::kRows; row += kRowsPerPass) {
    if (row + kRowsPerPass > Tile::kRows && row + first_row >= Tile::kRows) break;
    const Element* from = source(first_row + row) + first_column;
    // A single warp copies four rows a pass, which is half a period of the swizzle.
    const unsigned to = row % 8 == 0 ? Tile::step(first, row, 0) : tile.address(first_row + row, first_column);
    UNROLLED_FOR (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
      const bool in_width = column + Tile::kPanelColumns <= kWidth || column + first_column < kWidth;
      copy_async(Tile::step(to, 0, column), from + column, in_width && row < rows - first_row);
    }
  }
}

// The same, for one head's rows from `first_row` up to `length`.
template <int kWidth, class Tile, class Tensor>
DEVICE void start_copy(Tile tile, const Tensor& tensor, int example, int head, int first_row, int length) {
  const Element* rows = row_of(tensor, example, head, first_row);
  start_copy<kWidth>(tile, length - first_row, [&](int row) { return rows + row * tensor.row; });
}

// Waits until all the copies of all the block's threads have landed. As a barrier, it also ends all earlier reads.
DEVICE void finish_copies() {
  wait_for_own_copies();
  __syncthreads();
}
