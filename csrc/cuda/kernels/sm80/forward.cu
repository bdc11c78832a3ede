// The forward pass on mma.sync, for Ampere and newer.
//
// A block keeps a tile of queries and walks along the keys; each warp owns whole rows, so the softmax needs no other
// warp. K and V have one buffer each, and each is refilled while the other's product runs. Where the values are part of
// the keys, both buffers hold keys, in turn. Where a row of the output is too wide for one warp's registers, two warps
// find the same weights and each keeps half of the columns.
//
// For short queries, as in decoding, the rows hold several heads of one key head (pack-GQA), and the keys are split
// between blocks (split-KV). The last blocks to start then take no keys, and merge the others' results.
#include "attention/softmax.cuh"
#include "attention/splits.cuh"
#include "sm80/jobs.cuh"
#include "sm80/mma.cuh"
#include "sm80/stored.cuh"

constexpr int kWarps = Tiles::kThreads / 32, kRowWarps = kWarps / Tiles::kValueWarps;
constexpr int kWarpRows = Tiles::kQueries / kRowWarps, kWarpColumns = Tiles::kValueDim / Tiles::kValueWarps;
constexpr bool kLatent = Options::Storage::kLatent;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, kLatent ? Tiles::kHeadDim : Tiles::kValueDim>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);

using KeyElement = decltype(element_of(Parameters{}.key.data));
using ValueElement = decltype(element_of(Parameters{}.value.data));

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

DEVICE void attend(const Parameters& p, const Job job) {
  const int example = job.example, head = job.head * Tiles::kPackedHeads, key_head = unsigned(head) / p.group;
  const int first_row = job.tile * kTilePositions * Tiles::kPackedHeads;
  const int warp_row = (Tiles::kValueWarps == 1 ? warp_index() : warp_index() % kRowWarps) * kWarpRows;
  const int warp_column = Tiles::kValueWarps == 1 ? 0 : warp_index() / kRowWarps * kWarpColumns;

  const OwnRows own = OwnRows::of(p, example, job.tile);
  const Mask mask(p, example);
  const Score score(p, example);
  Walk<Along::kKeys> walk(mask, job.tile);
  if constexpr (Tiles::kSplitKeys) walk.keep_split(job.split, job.splits);

  KeyTile keys{shared_address(shared_memory)};
  ValueTile values{keys.end()};
  const QueryTile queries{values.end()};
  StoredCopy<KeyTile, Options::kHeadDim, KeyElement, Options::Storage::kKeyScales> key_copy;
  StoredCopy<ValueTile, Options::kValueDim, ValueElement, Options::Storage::kValueScales> value_copy;
  // Pages before the first query's window may have been freed.
  const Range live{Options::Storage::kPageSize ? mask.keys_seen_by({0, 1}).begin : 0, mask.key_length};
  auto start_keys = [&](Visit visit) {
    key_copy.start(p, keys, p.key, p.key_scales, example, key_example(p, example), key_head, visit.index * Tiles::kKeys,
                   live);
  };

  Visit visit = walk.next(head);
  if (visit) {
    start_copy<Options::kHeadDim>(queries, mask.query_length * Tiles::kPackedHeads - first_row, [&](unsigned row) {
      row += first_row;
      return row_of(p.query, own.example, head + row % Tiles::kPackedHeads, own.first + row / Tiles::kPackedHeads);
    });
    start_keys(visit);
    round_copies(queries);
  }

  Softmax<ScorePlace> softmax(score);
  Fragment<kWarpRows, kWarpColumns> output;
  output.clear();

  while (visit) {
    const Visit now = visit;
    const int first_key = now.index * Tiles::kKeys;
    const KeyTile landed = keys;

    // S = Q K^T, while V loads; or the next K, if V is part of this one.
    key_copy.finish(keys);
    if constexpr (kLatent) {
      keys.base = values.base, values.base = landed.base;
      if ((visit = walk.next(head))) start_keys(visit);
    } else {
      value_copy.start(p, values, p.value, p.value_scales, example, value_example(p, example), key_head, first_key,
                       live);
    }
    const auto tile = score.start_tile(now, ScorePlace(head, first_row + warp_row, first_key), mask);
    Scores scores;
    scores.clear();
    multiply_add(scores, left<SumOver::kColumns>(queries, warp_row), right<SumOver::kColumns>(landed, 0));
    score.apply(scores, tile, mask);

    // P = softmax(S) and O += P V, while the next K loads.
    if constexpr (!kLatent) {
      value_copy.finish(values);
      if ((visit = walk.next(head))) start_keys(visit);
    }
    softmax.absorb(scores);
    softmax.sum_rounded(scores);
    softmax.rescale(output);
    drop(p, example, scores, tile.place);
    multiply_add(output, RegisterOperand<Scores>{scores}, right<SumOver::kRows>(values, warp_column));
  }

  // The epilogue.
  const ScorePlace rows(head, first_row + warp_row, 0);
  softmax.finish(p, example, job.split, mask, rows, output, own, /*writes_statistics=*/warp_column == 0);
  write_output(p, p.output, own, job.split, rows, output, warp_column);
  softmax.write_remainder(p, own, job.split, rows, output, warp_column);
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned index = draw_ticket<Tiles::kSplitKeys>(p);
  if (Tiles::kSplitKeys && index >= p.jobs) {
    return merge_splits<kWarps>(p, (index - p.jobs) * kWarps + warp_index(), (gridDim.x - p.jobs) * kWarps);
  }
  if (const Job job = job_at(p, index); !Options::Storage::kListsJobs || job) attend(p, job);
  if constexpr (Tiles::kSplitKeys) report_split(p);
}
