// Where a forward kernel's query rows lie in Q and in the results, for padded and for ragged (varlen) batches.
#pragma once

#include "attention/tile_iterator.cuh"

struct QueryRows {
  int example;  // The batch index in Q and the results. All examples of a ragged batch share one.
  int first;    // The row of the example's query 0.
  int end;      // Only queries below this one are written.

  static DEVICE QueryRows for_example(const Parameters& p, int example) {
    if constexpr (!Options::Storage::kRagged) return {example, 0, p.queries};
    return {p.query_examples[example], p.query_starts[example], p.query_lengths[example]};
  }

  // If the number of packed heads does not divide the tile, its last rows repeat the next tile's first query. This
  // leaves that query to the next tile.
  static DEVICE QueryRows for_tile(const Parameters& p, int example, int tile) {
    QueryRows rows = for_example(p, example);
    constexpr bool kHasLeftoverRows = kPositionsPerTile * Tiles::kPackedHeads < Tiles::kQueries;
    if constexpr (kHasLeftoverRows) rows.end = min(rows.end, (tile + 1) * kPositionsPerTile);
    return rows;
  }
};

// With split-KV, the splits' partial results are stacked along the batch axis. This returns the index on that axis.
DEVICE int split_example(const Parameters& p, int example, int split) { return split * p.result_examples + example; }
