// The forward kernel. A work item keeps a block of query tiles that share a key head, and the keys stream past, so each
// tile of keys and values is packed once for the whole block.
#pragma once

#include "cpu/kernels/planning.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored.h"

namespace jax_attn::cpu {
namespace {

class ForwardItem {
 public:
  ForwardItem(const Call& call, const Options& options, const Epilogue& epilogue, const QueryBlock& block,
              Scratch& scratch)
      : call_(call),
        options_(options),
        epilogue_(epilogue),
        band_(options.masks.band_of(block.example)),
        example_(block.example),
        key_head_(block.key_head),
        block_(block),
        stored_(call, block.example, band_.lowest),
        queries_(Panel::take(scratch, block.rows(), words_for(call.query.width))),
        softmax_(Softmax::take(scratch, block.rows(), call.value.width)),
        keys_(Panel::take(scratch, transposed_rows(call.key.width), kTile)),
        values_(Panel::take(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::take_tile(scratch)),
        spare_(Panel::take_tile(scratch)),
        rounded_totals_(kPerWord > 1 && epilogue.remainder.data ? Panel::take(scratch, block.rows(), kLanes)
                                                                : Panel{}) {}

  void run() {
    const Range seen = band_.keys_of(block_.queries());
    const Range key_tiles = pieces_of(seen, kTile);
    for (Index number = key_tiles.begin; number < key_tiles.end; ++number) {
      attend_to(piece(number, kTile) & band_.keys, piece(number + 1, kTile) & seen);
    }
    finish_below(block_.size());
  }

 private:
  // Tiles are started as late and finished as early as possible, so that their memory traffic overlaps with products.
  void start_below(Index end) {
    if (started_ >= end) return;
    for (; started_ < end; ++started_) {
      const auto tile = block_[started_];
      const Index row = started_ * kTile;
      pack_by_features(queries_.from(row), call_.query.from(example_, tile.head, tile.queries.begin),
                       (tile.queries & band_.queries).size());
      softmax_.from(row).reset(tile.queries.size());
      if (rounded_totals_.data) clear(rounded_totals_.from(row), kTile);
    }
    if (end < block_.size()) lookahead_.expect(call_.query, example_, block_[end].head, block_[end].queries);
  }

  void finish_below(Index end) {
    start_below(end);
    for (; finished_ < end; ++finished_) {
      const auto tile = block_[finished_];
      const Index row = finished_ * kTile;
      float rounded_totals[kTile];
      if (rounded_totals_.data) write_totals(rounded_totals, rounded_totals_.from(row), tile.queries.size());
      epilogue_.write(softmax_.from(row), example_, tile.head, tile.queries, options_.dropout.survivor_scale(),
                      rounded_totals_.data ? rounded_totals : nullptr);
    }
  }

  void attend_to(Range keys, Range next_keys) {
    bool is_packed = false, all_are_done = true;  // Tiles are finished in order.
    for (Index number = finished_; number < block_.size(); ++number) {
      const auto tile = block_[number];
      const Range queries = tile.queries & band_.queries, seen = band_.keys_of(queries);
      all_are_done &= seen.empty() || seen.end <= keys.end;
      const bool is_last = all_are_done && !seen.empty();
      if (is_last) {
        for (const Sequence* each : {&epilogue_.remainder, &epilogue_.output})
          lookahead_.expect(*each, example_, tile.head, tile.queries);
      }
      options_.masks.for_each_patch(band_, example_, tile.head, queries, keys, [&](const Patch& patch) {
        if (!std::exchange(is_packed, true)) pack_keys(keys, next_keys);
        start_below(number + 1);
        attend(patch, number * kTile + patch.first_row());
      });
      if (is_last) finish_below(number + 1);
    }
  }

  void pack_keys(Range keys, Range next) {
    stored_.move_to(keys, next);
    const StoredTile& tile = stored_.now();
    pack_transposed(keys_, tile.rows(call_.key, key_head_, keys.begin), keys.size());
    pack_by_rows(values_, tile.rows(call_.value, key_head_, keys.begin), keys.size());

    alignas(kLine) float factors[kLanes * kTile];
    const auto has = [&](const Sequence& scales) {
      tile.read_scales({factors, kTile}, scales, {key_head_, key_head_ + 1});
      return scales.data;
    };
    if (has(call_.key_scales)) scale_columns(keys_, call_.key.width, tile.keys().size(), factors);
    if (has(call_.value_scales)) scale_rows(values_, tile.keys().size(), call_.value.width, factors);
    for (const Sequence* each : {&call_.value, &call_.key}) stored_.next().announce(*each, key_head_, lookahead_);
  }

  void attend(const Patch& patch, Index row) {
    const Index rows = patch.queries.size(), keys = patch.keys.size(), column = patch.first_column();
    multiply(scores_, as_is(queries_.from(row)), keys_.from(0, column), {rows, keys, call_.query.width},
             assign(options_.changes.scale_of(example_)), lookahead_);
    options_.changes.finish(patch, scores_);

    float decay[kTile];
    softmax_.from(row).absorb(scores_.data, rows, keys, decay);
    Panel weights = by_keys(scores_, rows, keys, spare_);
    if (rounded_totals_.data) add_to_totals(rounded_totals_.from(row), weights, rows, keys, decay);
    if (options_.dropout) {
      options_.dropout.drop(patch, scores_);
      weights = by_keys(scores_, rows, keys, spare_);
    }
    multiply(softmax_.mixed.from(row), as_is(weights), values_.from(column / kPerWord), {rows, call_.value.width, keys},
             rescale_and_add(decay), lookahead_);
  }

  const Call& call_;
  const Options& options_;
  const Epilogue& epilogue_;
  const Band band_;
  const Index example_, key_head_;
  const QueryBlock block_;
  StoredTiles stored_;
  const Panel queries_;
  const Softmax softmax_;
  const Panel keys_, values_, scores_, spare_;
  const Panel rounded_totals_;        // Only for the remainder, and only where the weights are rounded.
  Index started_ = 0, finished_ = 0;  // Counts of tiles.
  Lookahead lookahead_;
};

void run_forward(const Call& call, const Workers& workers) {
  const Options options(call, workers);
  const Epilogue epilogue(call);
  const double cost = cost_of(call, call.query.examples.count, call.queries, call.keys, options.masks.widest(), 1);
  for_each_query_block(
      call, workers, words_for(call.query.width) + call.value.width, cost,
      [&](const QueryBlock& block, Scratch& scratch) { ForwardItem(call, options, epilogue, block, scratch).run(); });
}

}  // namespace
}  // namespace jax_attn::cpu
