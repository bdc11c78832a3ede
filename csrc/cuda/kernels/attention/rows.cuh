// Which rows a job of a forward kernel has, and where they lie in the query and in the results.
#pragma once

#include "attention/walk.cuh"

struct OwnRows {
  int example;  // Of the query and the results, which a ragged batch's examples share.
  int first;    // The row there of query 0.
  int end;      // The job's queries lie below this one.

  static DEVICE OwnRows of(const Parameters& p, int example) {
    if constexpr (!Options::Storage::kRagged) return {example, 0, p.queries};
    return {p.query_examples[example], p.query_starts[example], p.query_lengths[example]};
  }

  // Packed heads need not fill a tile. Its last rows then repeat what the next tile has.
  static DEVICE OwnRows of(const Parameters& p, int example, int tile) {
    OwnRows rows = of(p, example);
    if constexpr (Tiles::kQueries % Tiles::kPackedHeads != 0) rows.end = min(rows.end, (tile + 1) * kTilePositions);
    return rows;
  }
};

// Each split's results are more examples in the forward pass's arrays.
DEVICE int slot_of(const Parameters& p, int example, int split) { return split * p.result_examples + example; }
