// Which work a block of the forward kernel takes.
#pragma once

#include "attention/schedule.cuh"

// One split of the keys, for one tile of queries.
struct Job : Work {
  int split, splits;

  DEVICE explicit operator bool() const { return splits > 0; }
};

// Where sequences differ in length, XLA has said how many jobs each gets: those of its tiles, times the splits that its
// keys deserve. A launch has blocks for as many as there could be, and the last of them find none. Whole warps call it.
DEVICE Job listed_job(const Parameters& p, unsigned index) {
  const int head = take(index, p.block_heads), number = index;
  int example = 0;
  for (int first = 0; first < p.examples; first += 32) {
    const int each = first + lane_index();
    example += __popc(__ballot_sync(kAllLanes, each < p.examples && p.job_ends[each] <= number));
  }
  if (example == p.examples) return {};
  const int splits = p.example_splits[example], from_end = p.job_ends[example] - 1 - number;
  return {{example, head, from_end / splits}, from_end % splits, splits};
}

DEVICE Job job_at(const Parameters& p, unsigned index) {
  if constexpr (Options::Storage::kListsJobs) return listed_job(p, index);
  const unsigned splits = Tiles::kSplitKeys ? p.splits : 1;
  return {locate</*kLastTileFirst=*/Options::kRight>(p, index / splits), int(index % splits), int(splits)};
}
