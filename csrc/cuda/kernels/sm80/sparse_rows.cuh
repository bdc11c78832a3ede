// The rows of a sparse kernel's block: Tiles::kPackedHeads heads of one query, and then padding.
#pragma once

#include "attention/chosen_keys.cuh"
#include "sm80/copy.cuh"

struct SparseRows : BlockHeads {
  int example, query;

  DEVICE SparseRows(const Parameters& p, WorkTile work)
      : BlockHeads(p, work), example(work.example), query(work.tile) {}

  static DEVICE bool is_head(int row) { return Tiles::kPackedHeads == Tiles::kQueries || row < Tiles::kPackedHeads; }

  // A row of Q, dO or dQ.
  template <class Tensor>
  DEVICE auto* pointer(const Tensor& tensor, int row) const {
    return row_pointer(tensor, example, first + row, query);
  }

  // Starts to fill `tile` with these rows, and its padding with zeros.
  template <int kWidth, class Tile, class Tensor>
  DEVICE void async_copy(Tile tile, const Tensor& tensor) const {
    async_copy_tile<kWidth>(tile, Tiles::kPackedHeads, [&](int row) { return pointer(tensor, row); });
  }

  // Loads the statistics of a thread's rows, in a fragment that begins at `warp_row`. Padding gets weights of 0.
  template <class Statistics, int kRows>
  DEVICE void load_statistics(const Parameters& p, Statistics (&rows)[kRows], int warp_row) const {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const int row = warp_row + lane_row() + 8 * r;
      rows[r] = Statistics::load(p, example, first + row, is_head(row) ? query : p.queries);
    }
  }

  // The coordinates of a warp's scores, which begin at this row and this column of a tile.
  template <class Coords>
  DEVICE Coords coords(int warp_row, int warp_column) const {
    return Coords(first, query * Tiles::kPackedHeads + warp_row, warp_column);
  }
};
