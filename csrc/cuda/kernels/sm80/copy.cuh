// Copies tiles from global to shared memory with cp.async, using all the threads of a block.
#pragma once

#include "attention/addressing.cuh"
#include "ptx/math.cuh"
#include "tile/shared_tile.cuh"

// The 16-byte chunks of a tile that one thread copies. `row` and `column` locate the first. `for_each` calls
// `body(address, row_offset, column_offset)` for each chunk, with offsets from the first.
template <class Tile>
struct ThreadChunks {
  static constexpr int kChunkElements = 16 / sizeof(Element), kThreadsPerRow = Tile::kSwizzleBytes / 16;
  static constexpr int kRowsPerPass = Tiles::kThreads / kThreadsPerRow;
  const Tile tile;
  const int row = thread_index() / kThreadsPerRow, column = thread_index() % kThreadsPerRow * kChunkElements;

  template <class Body>
  DEVICE void for_each(Body body) const {
    const unsigned first = tile.address(row, column);
    UNROLLED_FOR (int row_offset = 0; row_offset < Tile::kRows; row_offset += kRowsPerPass) {
      if (row_offset + kRowsPerPass > Tile::kRows && row_offset + row >= Tile::kRows) break;
      // A block of one warp copies four rows at a time, which is half the swizzle's period, so `advance` does not
      // apply.
      const unsigned address =
          row_offset % 8 == 0 ? Tile::advance(first, row_offset, 0) : tile.address(row + row_offset, column);
      UNROLLED_FOR (int column_offset = 0; column_offset < Tile::kColumns; column_offset += Tile::kPanelColumns) {
        body(Tile::advance(address, 0, column_offset), row_offset, column_offset);
      }
    }
  }
};

// Starts to fill `tile`. Row i comes from `source(i)`, which has kWidth elements. Rows from `rows` on and columns from
// kWidth on are not read but zero-filled, so that NaN in padding cannot reach a GEMM.
template <int kWidth, class Tile, class Source>
DEVICE void async_copy_tile(Tile tile, int rows, Source source) {
  const ThreadChunks<Tile> chunks{tile};
  static_assert(kWidth % chunks.kChunkElements == 0);
  chunks.for_each([&](unsigned destination, int row_offset, int column_offset) {
    const bool in_width = column_offset + Tile::kPanelColumns <= kWidth || column_offset + chunks.column < kWidth;
    cp_async<16>(destination, source(chunks.row + row_offset) + chunks.column + column_offset,
                 in_width && row_offset < rows - chunks.row);
  });
}

// Starts to fill `tile` with one head's rows from `first_row` on. Rows from `length` on are zero-filled.
template <int kWidth, class Tile, class Tensor>
DEVICE void async_copy_tile(Tile tile, const Tensor& tensor, int example, int head, int first_row, int length) {
  const Element* rows = row_pointer(tensor, example, head, first_row);
  async_copy_tile<kWidth>(tile, length - first_row, [&](int row) { return rows + row * tensor.row; });
}

// Rounds float32 tiles to TF32 in shared memory, once, so that the warps that read them need not. Each thread rounds
// the chunks that it copied, so this needs no barrier. It does nothing for 16-bit elements, or with split TF32.
template <class... Tile>
DEVICE void round_tiles_to_tf32(Tile... tiles) {
  if constexpr (kRoundsToTf32) {
    cp_async_wait_all();
    auto round = [](unsigned address, int, int) {
      const uint4 words = load_shared_bytes<16>(address);
      store_shared(address,
                   {round_to_tf32(words.x), round_to_tf32(words.y), round_to_tf32(words.z), round_to_tf32(words.w)});
    };
    (ThreadChunks<Tile>{tiles}.for_each(round), ...);
  }
}

// Waits until all threads' copies have arrived, and rounds `tiles`. Its barrier also ends all earlier reads of shared
// memory.
template <class... Tile>
DEVICE void wait_for_tiles(Tile... tiles) {
  round_tiles_to_tf32(tiles...);
  cp_async_wait_all();
  __syncthreads();
}
