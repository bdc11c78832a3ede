// The forward pass on mma.sync, for Ampere and newer.
//
// A block keeps one tile of queries and iterates over the key tiles. Each warp owns whole rows, so the softmax needs no
// communication between warps. K and V have one buffer each, which is refilled while the GEMM on the other runs. With a
// latent cache (MLA), where the values are the first columns of the keys, the two buffers hold alternate key tiles. If
// an output row is too wide for one warp's registers, two warps compute the same weights and each keeps half the
// columns.
//
// For short queries, as in decoding, the rows hold several query heads of one key head (pack-GQA), and the keys are
// split between blocks (split-KV). The last blocks to start then take no keys, and merge the others' partial results.
//
// In sparse attention the rows are heads of a single query, and the key tiles are gathered from that query's list.
#include "attention/softmax.cuh"
#include "attention/split_kv.cuh"
#include "sm80/forward_scheduler.cuh"
#include "sm80/kv_cache_loader.cuh"
#include "sm80/mma.cuh"

constexpr int kWarps = Tiles::kThreads / 32, kRowWarps = kWarps / Tiles::kValueWarps;
constexpr int kWarpRows = Tiles::kQueries / kRowWarps, kWarpColumns = Tiles::kValueDim / Tiles::kValueWarps;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, kLatent ? Tiles::kHeadDim : Tiles::kValueDim>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

DEVICE void process_work_tile(const Parameters& p, const SplitWorkTile work) {
  const BlockHeads heads(p, work);
  const int example = work.example, head = heads.first, key_head = heads.key_head;
  const int first_row = work.tile * kPositionsPerTile * Tiles::kPackedHeads;
  const int warp_row = (Tiles::kValueWarps == 1 ? warp_index() : warp_index() % kRowWarps) * kWarpRows;
  const int warp_column = Tiles::kValueWarps == 1 ? 0 : warp_index() / kRowWarps * kWarpColumns;

  const QueryRows query_rows = QueryRows::for_tile(p, example, work.tile);
  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  auto iterator = forward_key_iterator(p, mask, work);
  if constexpr (Tiles::kSplitKv) iterator.restrict_to_split(work.split, work.splits);

  KeyTile keys{shared_address(shared_memory)};
  ValueTile values{keys.end()};
  const QueryTile queries{values.end()};
  KeyLoader<KeyTile> key_loader;
  ValueLoader<ValueTile> value_loader;
  const Range valid_keys = valid_keys_of(mask);
  auto load_keys = [&](auto tile_info) {
    key_loader.start(p, keys, p.key, p.key_scales, example, key_example(p, example), key_head,
                     keys_of(tile_info, valid_keys));
  };

  auto tile_info = iterator.next(head);
  if (tile_info) {
    const int end_query = Options::kChosenKeys ? work.tile + 1 : mask.query_length;
    async_copy_tile<Options::kHeadDim>(queries, end_query * Tiles::kPackedHeads - first_row, [&](unsigned row) {
      row += first_row;
      return row_pointer(p.query, query_rows.example, head + row % Tiles::kPackedHeads,
                         query_rows.first + row / Tiles::kPackedHeads);
    });
    load_keys(tile_info);
    round_tiles_to_tf32(queries);
  }

  OnlineSoftmax<ScoreCoords> softmax(transform);
  Fragment<kWarpRows, kWarpColumns> output_accumulator;
  output_accumulator.clear();

  while (tile_info) {
    const auto current_tile = tile_info;
    const int first_key = current_tile.index * Tiles::kKeys;
    const KeyTile current_keys = keys;

    // S = Q K^T, while V loads. With a latent cache V is part of K, so the next K loads instead.
    key_loader.wait(keys);
    if constexpr (kLatent) {
      keys.base = values.base, values.base = current_keys.base;
      if ((tile_info = iterator.next(head))) load_keys(tile_info);
    } else {
      value_loader.start(p, values, p.value, p.value_scales, example, value_example(p, example), key_head,
                         keys_of(current_tile, valid_keys));
    }
    const auto tile = transform.start_tile(current_tile, ScoreCoords(head, first_row + warp_row, first_key), mask);
    Scores scores;
    scores.clear();
    gemm(scores, operand_a<Major::kK>(queries, warp_row), operand_b<Major::kK>(current_keys, 0));
    transform.apply(scores, tile, mask);

    // P = softmax(S) and O += P V, while the next K loads.
    if constexpr (!kLatent) {
      value_loader.wait(values);
      if ((tile_info = iterator.next(head))) load_keys(tile_info);
    }
    softmax.update(scores);
    softmax.add_rounded_weights(scores);
    softmax.rescale_output(output_accumulator);
    apply_dropout(p, example, scores, tile.coords);
    gemm(output_accumulator, RegisterOperand<Scores>{scores}, operand_b<Major::kMN>(values, warp_column));
  }

  // The epilogue.
  const ScoreCoords rows(head, first_row + warp_row, 0);
  softmax.finalize(p, example, work.split, mask, rows, output_accumulator, query_rows,
                   /*writes_statistics=*/warp_column == 0);
  write_output(p, p.output, query_rows, work.split, rows, output_accumulator, warp_column);
  softmax.write_remainder(p, query_rows, work.split, rows, output_accumulator, warp_column);
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned index = logical_block_id<Tiles::kSplitKv>(p);
  if (Tiles::kSplitKv && index >= p.work_tiles) {
    return merge_splits<kWarps>(p, (index - p.work_tiles) * kWarps + warp_index(), (gridDim.x - p.work_tiles) * kWarps);
  }
  if (const SplitWorkTile work = forward_work_tile(p, index); !Options::Storage::kVarlenSchedule || work) {
    process_work_tile(p, work);
  }
  if constexpr (Tiles::kSplitKv) signal_split_written(p);
}
