// The forward pass on mma.sync, for Ampere and newer.
//
// A block keeps a tile of queries and walks along the keys; each warp owns whole rows, so the softmax needs no other
// warp. K and V have one buffer each, and each is refilled while the other's product runs.
//
// For short queries, as in decoding, the rows hold several heads of one key head (pack-GQA), and the keys are split
// between blocks, whose results are merged afterwards (split-KV).
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/walk.cuh"
#include "sm80/copy.cuh"
#include "sm80/mma.cuh"

constexpr int kWarpRows = Tiles::kQueries / (Tiles::kThreads / 32);

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned splits = Tiles::kSplitKeys ? p.splits : 1, split = blockIdx.x % splits;
  const Work work = locate</*kLastTileFirst=*/Options::kRight>(p, blockIdx.x / splits);
  const int example = work.example, head = work.head * Tiles::kPackedHeads, key_head = unsigned(head) / p.group;
  const int first_query = work.tile * Tiles::kQueries, warp_row = warp_index() * kWarpRows;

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
    start_copy<Options::kHeadDim>(queries, (mask.query_length - first_query) * Tiles::kPackedHeads, [&](unsigned row) {
      return row_of(p.query, example, head + row % Tiles::kPackedHeads, first_query + row / Tiles::kPackedHeads);
    });
    start_keys(visit);
  }

  Softmax<ScorePlace> softmax(score);
  Fragment<kWarpRows, Tiles::kValueDim> output;
  output.clear();

  while (visit) {
    const int first_key = visit.index * Tiles::kKeys;

    // S = Q K^T, while V loads.
    finish_copies();
    start_copy<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key, mask.key_length);
    Scores scores;
    scores.clear();
    multiply_add(scores, left<SumOver::kColumns>(queries, warp_row), right<SumOver::kColumns>(keys, 0));

    const ScorePlace place(head, first_query + warp_row, first_key);
    with_edge_flag(visit, [&](auto edge) { score.apply<edge.value>(scores, place, mask); });

    // P = softmax(S) and O += P V, while the next K loads.
    finish_copies();
    visit = walk.next(head);
    if (visit) start_keys(visit);
    softmax.absorb(scores);
    softmax.rescale(output);
    drop(p, example, scores, place);
    multiply_add(output, RegisterOperand<Scores>{scores}, right<SumOver::kRows>(values, 0));
  }

  // The epilogue.
  const ScorePlace rows(head, first_query + warp_row, 0);
  softmax.finish(p, example, split, mask, rows, output);
  write_output(p, slot_of(p, example, split), rows, output);
}
