// The forward pass on mma.sync, for Ampere and newer.
//
// A block keeps a tile of queries and walks along the keys; each warp owns whole rows, so the softmax needs no other
// warp. K and V have one buffer each, and each is refilled while the other's product runs.
//
// For short queries, as in decoding, the rows hold several heads of one key head (pack-GQA), and the keys are split
// between blocks (split-KV). The last blocks to start then take no keys, and merge the others' results.
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/splits.cuh"
#include "sm80/copy.cuh"
#include "sm80/mma.cuh"

constexpr int kWarps = Tiles::kThreads / 32, kWarpRows = Tiles::kQueries / kWarps;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned job = draw_ticket<Tiles::kSplitKeys>(p);
  if (Tiles::kSplitKeys && job >= p.jobs) {
    return merge_splits<kWarps>(p, (job - p.jobs) * kWarps + warp_index(), (gridDim.x - p.jobs) * kWarps);
  }
  const unsigned splits = Tiles::kSplitKeys ? p.splits : 1, split = job % splits;
  const Work work = locate</*kLastTileFirst=*/Options::kRight>(p, job / splits);
  const int example = work.example, head = work.head * Tiles::kPackedHeads, key_head = unsigned(head) / p.group;
  const int first_row = work.tile * Tiles::kQueries, warp_row = warp_index() * kWarpRows;

  const Mask mask(p, example);
  const Score score(p, example);
  Walk<Along::kKeys> walk(mask, work.tile);
  if constexpr (Tiles::kSplitKeys) walk.keep_split(split, splits);

  const KeyTile keys{shared_address(shared_memory)};
  const ValueTile values{keys.end()};
  const QueryTile queries{values.end()};
  auto start_keys = [&](Visit visit) {
    start_copy<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, visit.index * Tiles::kKeys,
                                  mask.key_length);
  };

  Visit visit = walk.next(head);
  if (visit) {
    start_copy<Options::kHeadDim>(queries, mask.query_length * Tiles::kPackedHeads - first_row, [&](unsigned row) {
      row += first_row;
      return row_of(p.query, example, head + row % Tiles::kPackedHeads, row / Tiles::kPackedHeads);
    });
    start_keys(visit);
    round_copies(queries);
  }

  Softmax<ScorePlace> softmax(score);
  Fragment<kWarpRows, Tiles::kValueDim> output;
  output.clear();

  while (visit) {
    const int first_key = visit.index * Tiles::kKeys;

    // S = Q K^T, while V loads.
    finish_copies(keys);
    start_copy<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key, mask.key_length);
    const auto tile = score.start_tile(visit, ScorePlace(head, first_row + warp_row, first_key), mask);
    Scores scores;
    scores.clear();
    multiply_add(scores, left<SumOver::kColumns>(queries, warp_row), right<SumOver::kColumns>(keys, 0));
    score.apply(scores, tile, mask);

    // P = softmax(S) and O += P V, while the next K loads.
    finish_copies(values);
    visit = walk.next(head);
    if (visit) start_keys(visit);
    softmax.absorb(scores);
    softmax.rescale(output);
    drop(p, example, scores, tile.place);
    multiply_add(output, RegisterOperand<Scores>{scores}, right<SumOver::kRows>(values, 0));
  }

  // The epilogue.
  const ScorePlace rows(head, first_row + warp_row, 0);
  softmax.finish(p, example, split, mask, rows, output);
  write_output(p, slot_of(p, example, split), rows, output);
  if constexpr (Tiles::kSplitKeys) report_split(p);
}
