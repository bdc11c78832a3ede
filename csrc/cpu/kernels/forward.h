// The forward kernel, which is FlashAttention's. A work item keeps a block of query tiles that share a key head, and
// loops over the keys, so each tile of keys and values is packed once for the whole block.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

class ForwardItem {
 public:
  ForwardItem(const Call& call, const ScoreOptions& options, const Epilogue& epilogue, const QueryBlock& block,
              Scratch& scratch)
      : call_(call),
        options_(options),
        epilogue_(epilogue),
        band_(options.masks.band_of(block.example)),
        example_(block.example),
        key_head_(block.key_head),
        block_(block),
        kv_tiles_(call, block.example, band_.min_diagonal),
        queries_(Panel::allocate(scratch, block.rows(), words_for(call.query.width))),
        softmax_(allocate_softmax(scratch)),
        keys_(Panel::allocate(scratch, transposed_rows(call.key.width), kTile)),
        values_(Panel::allocate(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        earlier_splits_(call.is_batch_invariant ? allocate_softmax(scratch) : OnlineSoftmax{}),
        scales_(Panel::allocate_tile(scratch, 2)),
        splits_(scratch.allocate<SplitProgress>(block.size())) {}

  // `next` is the block that this thread takes next, if that is known.
  void run(const QueryBlock* next) {
    if (next) prefetch_first_tiles(*next);
    const Range visible = band_.visible_keys(block_.queries());
    const Range key_tiles = intervals_covering(visible, kTile);
    for (Index index = key_tiles.begin; index < key_tiles.end; ++index) {
      process_key_tile(nth_interval(index, kTile) & band_.keys, nth_interval(index + 1, kTile) & visible);
    }
    finish_tiles_before(block_.size());
  }

 private:
  // In a batch-invariant call: which split of the keys a query tile is in, and whether it has seen another.
  struct SplitProgress {
    Index current = -1;
    bool has_earlier = false;
  };

  OnlineSoftmax allocate_softmax(Scratch& scratch) const {
    return OnlineSoftmax::allocate(scratch, block_.rows(), call_.value.width, epilogue_.needs_rounded_sums());
  }

  // A short block would otherwise spend a tenth of its time waiting for these.
  void prefetch_first_tiles(const QueryBlock& block) {
    const auto tile = block[0];
    prefetcher_.enqueue(call_.query, block.example, tile.head, tile.queries);
    if (call_.pages.table) return;
    const Band band = options_.masks.band_of(block.example);
    const Range keys = nth_interval(band.visible_keys(tile.queries).begin / kTile, kTile) & band.keys;
    for (const TensorView* each : {&call_.value, &call_.key})
      prefetcher_.enqueue(*each, block.example, block.key_head, keys);
  }

  // Packs the queries and resets the softmax of the tiles before `end`. Query tiles are started as late and finished as
  // early as possible, so that their memory traffic overlaps with the GEMMs.
  void start_tiles_before(Index end) {
    if (started_ >= end) return;
    for (; started_ < end; ++started_) {
      const auto tile = block_[started_];
      const Index row = started_ * kTile;
      pack_lhs(queries_.from(row), call_.query.from(example_, tile.head, tile.queries.begin),
               (tile.queries & band_.queries).size());
      softmax_.from(row).reset(tile.queries.size());
      splits_[started_] = {};
    }
    if (end < block_.size()) prefetcher_.enqueue(call_.query, example_, block_[end].head, block_[end].queries);
  }

  // Writes the results of the query tiles before `end`.
  void finish_tiles_before(Index end) {
    start_tiles_before(end);
    for (; finished_ < end; ++finished_) {
      const auto tile = block_[finished_];
      const Index row = finished_ * kTile;
      const bool has_splits = splits_[finished_].has_earlier;
      if (has_splits) end_split(finished_);
      const OnlineSoftmax softmax = (has_splits ? earlier_splits_ : softmax_).from(row);
      epilogue_.write(softmax, example_, tile.head, tile.queries, options_.dropout.survivor_scale());
    }
  }

  // Starts a new softmax for a query tile wherever the decode kernel would, so that both round alike.
  void enter_split(Index index, Index split) {
    const Index previous = std::exchange(splits_[index].current, split);
    if (previous < 0 || previous == split) return;
    end_split(index);
    softmax_.from(index * kTile).reset(block_[index].queries.size());
  }

  void end_split(Index index) {
    const Index rows = block_[index].queries.size();
    const OnlineSoftmax total = earlier_splits_.from(index * kTile);
    if (!std::exchange(splits_[index].has_earlier, true)) total.reset(rows);
    total.merge(softmax_.from(index * kTile), rows, call_.value.width);
  }

  // Updates each query tile that sees one of `keys`, and finishes those that see no later key.
  void process_key_tile(Range keys, Range next_keys) {
    bool is_packed = false, all_are_done = true;  // Query tiles are finished in order.
    for (Index index = finished_; index < block_.size(); ++index) {
      const auto tile = block_[index];
      const Range queries = tile.queries & band_.queries, visible = band_.visible_keys(queries);
      all_are_done &= visible.empty() || visible.end <= keys.end;
      const bool is_last = all_are_done && !visible.empty();
      if (is_last) {
        for (const TensorView* each : {&epilogue_.remainder, &epilogue_.output})
          prefetcher_.enqueue(*each, example_, tile.head, tile.queries);
      }
      options_.masks.for_each_subtile(band_, example_, tile.head, queries, keys, [&](const Subtile& subtile) {
        if (!std::exchange(is_packed, true)) pack_keys(keys, next_keys);
        start_tiles_before(index + 1);
        if (call_.is_batch_invariant) enter_split(index, keys.begin / kKeysPerSplit);
        process_subtile(subtile, index * kTile + subtile.first_row());
      });
      if (is_last) finish_tiles_before(index + 1);
    }
  }

  void pack_keys(Range keys, Range next) {
    kv_tiles_.advance_to(keys, next);
    const KvTile& tile = kv_tiles_.current();
    pack_rhs_transposed(keys_, tile.rows(call_.key, key_head_, keys.begin), keys.size());
    pack_rhs(values_, tile.rows(call_.value, key_head_, keys.begin), keys.size());
    tile.read_scales(scales_, call_.key_scales, {key_head_, key_head_ + 1});
    tile.read_scales(scales_.from(1), call_.value_scales, {key_head_, key_head_ + 1});
    for (const TensorView* each : {&call_.value, &call_.key})
      kv_tiles_.next().enqueue_prefetch(*each, key_head_, prefetcher_);
  }

  // S = Q K^T, the online softmax, and O += P V. `row` is the index of the first query within the block.
  void process_subtile(const Subtile& subtile, Index row) {
    const Index rows = subtile.queries.size(), keys = subtile.keys.size(), column = subtile.first_column();
    gemm(scores_, untransposed(queries_.from(row)), keys_.from(0, column), {rows, keys, call_.query.width},
         assign(options_.score_transform.scale_of(example_)), prefetcher_);
    if (call_.key_scales.data) scale_columns(scores_, rows, keys, scales_[0] + column);
    options_.score_transform.apply(subtile, scores_);

    float row_scale[kTile];
    const bool changes_weights = call_.value_scales.data || options_.dropout;
    Panel weights =
        softmax_.from(row).update(scores_.data, rows, keys, row_scale, changes_weights ? Panel{} : pack_buffer_);
    if (call_.value_scales.data) scale_columns(scores_, rows, keys, scales_[1] + column);
    if (changes_weights) weights = pack_along_keys(scores_, rows, keys, pack_buffer_);
    if (softmax_.rounded_sums.data) add_to_row_sums(softmax_.rounded_sums.from(row), weights, rows, keys, row_scale);
    if (options_.dropout) {
      options_.dropout.drop(subtile, scores_);
      weights = pack_along_keys(scores_, rows, keys, pack_buffer_);
    }
    gemm(softmax_.output_accumulator.from(row), untransposed(weights), values_.from(column / kElementsPerWord),
         {rows, call_.value.width, keys}, rescale_and_add(row_scale), prefetcher_);
  }

  const Call& call_;
  const ScoreOptions& options_;
  const Epilogue& epilogue_;
  const Band band_;
  const Index example_, key_head_;
  const QueryBlock block_;
  KvTileIterator kv_tiles_;
  const Panel queries_;
  const OnlineSoftmax softmax_;
  const Panel keys_, values_, scores_, pack_buffer_;
  const OnlineSoftmax earlier_splits_;  // Only allocated in a batch-invariant call.
  const Panel scales_;  // The quantisation scales of the tile's keys, and in a second row those of its values.
  SplitProgress* const splits_;
  Index started_ = 0, finished_ = 0;  // How many of the block's query tiles have been started and finished.
  Prefetcher prefetcher_;
  [[maybe_unused]] GemmScope gemm_scope_;
};

void run_forward(const Call& call, const Workers& workers) {
  const ScoreOptions options(call, workers);
  const Epilogue epilogue(call);
  const double cost =
      estimate_cost(call, call.query.examples.count, call.queries, call.keys, options.masks.max_keys_per_query(), 1);
  for_each_query_block(call, workers, words_for(call.query.width) + call.value.width, cost,
                       [&](const QueryBlock& block, const QueryBlock* next, Scratch& scratch) {
                         ForwardItem(call, options, epilogue, block, scratch).run(next);
                       });
}

}  // namespace
}  // namespace jax_attn::cpu
