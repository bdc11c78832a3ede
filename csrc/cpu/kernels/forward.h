// The forward kernel. A work item keeps a block of query tiles that share a key head, and the keys stream past, so each
// tile of keys and values is packed once for the whole block.
#pragma once

#include "cpu/kernels/planning.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"

namespace jax_attn::cpu {
namespace {

class ForwardItem {
 public:
  // A key head's query tiles are numbered by position first, then by head of the group. `tiles` is a range of those.
  ForwardItem(const ForwardCall& call, const Masks& masks, Index example, Index key_head, Range tiles, Scratch& scratch)
      : call_(call),
        masks_(masks),
        band_(call, example),
        example_(example),
        key_head_(key_head),
        tiles_(tiles),
        queries_(Panel::take(scratch, tiles.size() * kTile, words_for(call.query.width))),
        softmax_(Softmax::take(scratch, tiles.size() * kTile, call.value.width)),
        keys_(Panel::take_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::take(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::take_tile(scratch)),
        spare_(Panel::take_tile(scratch)) {}

  void run() const {
    for_each_tile([&](Index head, Range queries, Index row) {
      pack_by_features(queries_.from(row), call_.query.from(example_, head, queries.begin),
                       (queries & band_.queries).size());
      softmax_.from(row).reset(queries.size());
      softmax_.from(row).start_with_sink(call_, example_, head, queries.size());
    });

    const Range all_queries = {queries_of(tiles_.begin).begin, queries_of(tiles_.end - 1).end};
    const Range key_tiles = pieces_of(band_.keys_of(all_queries), kTile);
    for (Index tile = key_tiles.begin; tile < key_tiles.end; ++tile) attend_to(piece(tile, kTile) & band_.keys);

    for_each_tile(
        [&](Index head, Range queries, Index row) { softmax_.from(row).finish(call_, example_, head, queries); });
  }

 private:
  Range queries_of(Index tile) const { return piece(tile / call_.group(), kTile) & Range{0, call_.queries}; }

  // `visit` gets a tile's head and queries, and its first row in the block's panels.
  template <typename Visit>
  void for_each_tile(Visit visit) const {
    for (Index tile = tiles_.begin; tile < tiles_.end; ++tile) {
      visit(key_head_ * call_.group() + tile % call_.group(), queries_of(tile), (tile - tiles_.begin) * kTile);
    }
  }

  void attend_to(Range keys) const {
    bool is_packed = false;
    for_each_tile([&](Index head, Range queries, Index row) {
      masks_.for_each_patch(band_, example_, head, queries & band_.queries, keys, [&](const Patch& patch) {
        if (!std::exchange(is_packed, true)) {
          pack_transposed(keys_, call_.key.from(example_, key_head_, keys.begin), keys.size());
          pack_by_rows(values_, call_.value.from(example_, key_head_, keys.begin), keys.size());
        }
        attend(patch, row + patch.first_row());
      });
    });
  }

  void attend(const Patch& patch, Index row) const {
    const Index rows = patch.queries.size(), keys = patch.keys.size(), column = patch.first_column();
    multiply(scores_, as_is(queries_.from(row)), keys_.from(0, column), {rows, keys, call_.query.width},
             assign(call_.scale_of(example_, patch.head)));
    finish_scores(call_, band_, patch, scores_);

    float decay[kTile];
    softmax_.from(row).absorb(scores_, rows, keys, decay);
    drop(call_, patch, scores_);
    multiply(softmax_.mixed.from(row), as_is(by_keys(scores_, rows, keys, spare_)), values_.from(column / kPerWord),
             {rows, call_.value.width, keys}, rescale_and_add(decay));
  }

  const ForwardCall& call_;
  const Masks& masks_;
  const Band band_;
  const Index example_, key_head_;
  const Range tiles_;
  const Panel queries_;
  const Softmax softmax_;
  const Panel keys_, values_, scores_, spare_;
};

void run_forward(const ForwardCall& call, const Workers& workers) {
  const Masks masks(call, workers);
  const Index jobs = call.batch * call.key_heads, tiles = ceil_div(call.queries, kTile) * call.group();
  const Index tile_bytes = kTile * 4 * (words_for(call.query.width) + call.value.width);
  const double cost = cost_of(call, 1);
  const Blocks blocks(tiles, kResidentBytes / tile_bytes, jobs, workers.threads_for(cost));

  // Under a causal mask the last queries have the most to do, so they go first.
  workers.run(blocks.count * jobs, cost, [&](Index item, Scratch& scratch) {
    const Index block = blocks.count - 1 - item / jobs, job = item % jobs;
    const Range own = piece(block, blocks.size) & Range{0, tiles};
    ForwardItem(call, masks, job / call.key_heads, job % call.key_heads, own, scratch).run();
  });
}

}  // namespace
}  // namespace jax_attn::cpu
