// Asynchronous copies from global to shared memory, by all the threads of a block.
#pragma once

#include "attention/arrays.cuh"
#include "ptx/math.cuh"
#include "tile/shared_tile.cuh"

// Where a thread's first 16-byte chunk of a tile lies. `for_each` visits its chunks, with their steps from there.
template <class Tile>
struct OwnChunks {
  static constexpr int kChunk = 16 / sizeof(Element), kThreadsPerRow = Tile::kSpan / 16;
  static constexpr int kRowsPerPass = Tiles::kThreads / kThreadsPerRow;
  const Tile tile;
  const int row = thread_index() / kThreadsPerRow, column = thread_index() % kThreadsPerRow * kChunk;

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    const unsigned first = tile.address(row, column);
    UNROLLED_FOR (int down = 0; down < Tile::kRows; down += kRowsPerPass) {
      if (down + kRowsPerPass > Tile::kRows && down + row >= Tile::kRows) break;
      // A single warp takes four rows a pass, which is half a period of the swizzle.
      const unsigned address = down % 8 == 0 ? Tile::step(first, down, 0) : tile.address(row + down, column);
      UNROLLED_FOR (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns) {
        visit(Tile::step(address, 0, across), down, across);
      }
    }
  }
};

// Starts to fill `tile`. Row i comes from `source(i)`, which has kWidth elements. Rows from `rows` on and columns from
// kWidth on become zeros and are never read, so whatever lies beyond a length stays out of every product.
template <int kWidth, class Tile, class Source>
DEVICE void start_copy(Tile tile, int rows, Source source) {
  const OwnChunks<Tile> own{tile};
  static_assert(kWidth % own.kChunk == 0);
  own.for_each([&](unsigned to, int down, int across) {
    const bool in_width = across + Tile::kPanelColumns <= kWidth || across + own.column < kWidth;
    copy_async<16>(to, source(own.row + down) + own.column + across, in_width && down < rows - own.row);
  });
}

// The same, for one head's rows from `first_row` up to `length`.
template <int kWidth, class Tile, class Tensor>
DEVICE void start_copy(Tile tile, const Tensor& tensor, int example, int head, int first_row, int length) {
  const Element* rows = row_of(tensor, example, head, first_row);
  start_copy<kWidth>(tile, length - first_row, [&](int row) { return rows + row * tensor.row; });
}

// Float32 tiles are rounded to TF32 where they land: once, and not by each warp that reads them. Each thread rounds
// what it copied, so this needs no barrier.
template <class... Tile>
DEVICE void round_copies(Tile... tiles) {
  if constexpr (kSame<Element, float>) {
    wait_for_own_copies();
    auto round = [](unsigned address, int, int) {
      const uint4 words = load_shared_bytes<16>(address);
      store_shared(address,
                   {round_to_tf32(words.x), round_to_tf32(words.y), round_to_tf32(words.z), round_to_tf32(words.w)});
    };
    (OwnChunks<Tile>{tiles}.for_each(round), ...);
  }
}

// Waits until all the threads' copies have landed in `tiles`. As a barrier, it also ends all earlier reads.
template <class... Tile>
DEVICE void finish_copies(Tile... tiles) {
  round_copies(tiles...);
  wait_for_own_copies();
  __syncthreads();
}
