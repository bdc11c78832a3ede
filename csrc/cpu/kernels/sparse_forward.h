// The forward pass of sparse attention. Each query is a decoding step over its own list of keys, with the heads of one
// group as the tile's rows.
#pragma once

#include "cpu/kernels/gathered_gemm.h"
#include "cpu/kernels/key_lists.h"
#include "cpu/kernels/recompute.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

struct SparseForwardCall {
  const SparseCall sparse;
  const Epilogue epilogue;
  const SoftmaxStatistics statistics;  // The epilogue writes them, and `add_entry_weights` reads them back.
  const TensorView entry_weights;

  SparseForwardCall(const Call& call, const ScoreOptions& options)
      : sparse(call, options), epilogue(call), statistics(call), entry_weights(call.tensor("entry_weights", "btkc")) {
    require(!entry_weights.data || entry_weights.dtype == DType::kFloat32, "entry_weights", "has the wrong dtype");
  }
};

// Consecutive queries of one key head.
class SparseForwardItem {
 public:
  SparseForwardItem(const SparseForwardCall& pass, Index example, Index key_head, Range queries, Scratch& scratch)
      : pass_(pass),
        call_(pass.sparse.call),
        example_(example),
        key_head_(key_head),
        queries_(queries),
        lists_(pass.sparse, queries.size(), 1, scratch),
        entry_at_(returns_weights() ? scratch.allocate<std::int32_t>(queries.size() * pass.sparse.capacity) : nullptr) {
    for (Index query = queries.begin; query < queries.end; ++query) lists_.append(example, key_head, query, entry_at_);
    if (returns_weights()) clear(pass.entry_weights.from(example, key_head, queries.begin), queries.size());
  }

  // Attends with up to one tile of `heads`.
  void run(Range heads, Scratch scratch) const {
    const ScoreTransform& score_transform = pass_.sparse.options.score_transform;
    const Index rows = heads.size();
    InterleavedRows queries(call_.query.width, scratch);
    GatheredTile keys(call_.key, scratch), values(call_.value, scratch);
    const auto push = [&](Range places) {
      keys.push(gather(call_.key, places), places.size()), values.push(gather(call_.value, places), places.size());
    };
    const Panel scores = Panel::allocate_tile(scratch), pack_buffer = Panel::allocate_tile(scratch);
    const OnlineSoftmax softmax =
        OnlineSoftmax::allocate(scratch, kTile, call_.value.width, pass_.epilogue.needs_rounded_sums());
    // A list's weights are known only at its end, so all its tiles of scores are kept until then.
    const Index kept_rows = returns_weights() * round_up(rows, kExpInterleave);
    const Panel kept = Panel::allocate_tile(scratch, kept_rows * ceil_div(pass_.sparse.capacity, kTile));

    push(lists_.first_tile(0));
    for (Index query = queries_.begin; query < queries_.end; ++query) {
      const Index list = query - queries_.begin, first = lists_.places(list).begin;
      queries.pack(call_.query.across_heads(example_, heads.begin, query), rows);
      softmax.reset(rows);
      lists_.for_each_tile(list, [&](Range places, Range next) {
        const Index count = places.size();
        push(next);
        queries.multiply(scores, keys, score_transform.scale_of(example_));
        apply_scales(call_.key_scales, places, next, scores, rows);
        score_transform.apply(ListTile(example_, rows, count), scores);
        std::copy_n(scores.data, kept_rows * kTile, kept[(places.begin - first) / kTile * kept_rows]);

        float row_scale[kTile];
        Panel weights =
            softmax.update(scores.data, rows, count, row_scale, call_.value_scales.data ? Panel{} : pack_buffer);
        if (call_.value_scales.data) {
          apply_scales(call_.value_scales, places, next, scores, rows);
          weights = pack_along_keys(scores, rows, count, pack_buffer);
        }
        if (softmax.rounded_sums.data) add_to_row_sums(softmax.rounded_sums, weights, rows, count, row_scale);
        add_weighted_rows(softmax.output_accumulator, row_scale, weights, rows, values);
      });
      for (Index row = 0; row < rows; ++row)
        pass_.epilogue.write(softmax.from(row), example_, heads.begin + row, {query, query + 1});
      if (returns_weights()) add_entry_weights(heads, query, kept, kept_rows);
    }
  }

 private:
  bool returns_weights() const { return pass_.entry_weights.data; }
  RowView gather(const TensorView& source, Range places) const {
    return lists_.gather(source, example_, key_head_, places.begin);
  }

  // Multiplies a tile by a quantised cache's scales for the keys or the values, and prefetches the next tile's.
  void apply_scales(const TensorView& scales, Range places, Range next, Panel tile, Index rows) const {
    if (!scales.data) return;
    float factors[kTile];
    gather_scales({factors, kTile}, {gather(scales, places), places.size()});
    scale_columns(tile, rows, places.size(), factors);
    for (Index j = 0; j < next.size(); ++j) prefetch<Cache::kL1>(gather(scales, next).row<float>(j), 0);
  }

  // `scores` has one tile of `tile_rows` after the other.
  void add_entry_weights(Range heads, Index query, Panel scores, Index tile_rows) const {
    RecomputedWeights weights;
    weights.start(call_, pass_.statistics, {example_, heads, query});
    float* const by_entry = pass_.entry_weights.from(example_, key_head_, query).row<float>(0);
    lists_.for_each_tile(query - queries_.begin, [&](Range places, Range) {
      float by_key[kTile] = {};
      weights.recompute(scores.data, {0, heads.size()}, places.size(), [&](Vec weight, Index i, Index j) {
        if (i < heads.size()) store(by_key + j, load(by_key + j) + weight);
      });
      for (Index j = 0; j < places.size(); ++j) by_entry[entry_at_[places.begin + j]] += by_key[j];
      scores = scores.from(tile_rows);
    });
  }

  const SparseForwardCall& pass_;
  const Call& call_;
  const Index example_, key_head_;
  const Range queries_;
  VisibleKeyLists lists_;
  std::int32_t* const entry_at_;
};

void run_sparse_forward(const Call& call, const Workers& workers) {
  const ScoreOptions options(call, workers);
  const SparseForwardCall pass(call, options);
  const double cost = pass.sparse.cost(2);
  const Index threads = workers.threads_for(cost), group = call.group_size(), jobs = call.batch * call.key_heads;
  constexpr Index kMostPlaces = 1 << 16, kMostQueries = 64;
  const BlockPartition blocks(call.queries, std::min(kMostPlaces / pass.sparse.capacity, kMostQueries), jobs, threads);

  // A decoding step may have fewer queries than there are threads. Those then divide each group's heads, unless they
  // would have to add up the heads' weights.
  constexpr Index kLeastHeads = 16;
  const Index most_parts = pass.entry_weights.data ? 1 : std::max<Index>(group / kLeastHeads, 1);
  const Index parts = std::min(ceil_div(threads, blocks.count * jobs), most_parts);
  const Index part_size = ceil_div(group, parts), pack_size = ceil_div(part_size, ceil_div(part_size, kTile));

  workers.run(jobs * blocks.count * parts, cost, [&](Index number, Scratch& scratch) {
    const Index part = number % parts, block = number / parts % blocks.count, job = number / parts / blocks.count;
    const Index key_head = job % call.key_heads;
    const SparseForwardItem item(pass, job / call.key_heads, key_head,
                                 nth_interval(block, blocks.size) & Range{0, call.queries}, scratch);
    const Range heads = (nth_interval(part, part_size) & Range{0, group}) + key_head * group;
    for (Index head = heads.begin; head < heads.end; head += pack_size)
      item.run(Range{head, head + pack_size} & heads, scratch);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
