// The ranking pass of `top_keys`. A work item keeps a block of queries, with all the heads of one key head, and loops
// over tiles of keys. It sums each query's products over the heads, and offers them to that query's `Selection`.
//
// Where there are too few queries for the threads, the keys are split too. A score's bits and an exact selection depend
// on neither division, so a decoding step chooses the keys that a prefill does.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/group_rows.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/selection.h"
#include "cpu/kernels/skinny_qk.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

struct RankingCall {
  const Call& call;
  const Masks masks;
  const float* const weights;  // [B,N,T] or null.
  const bool has_relu;
  const bool sums_queries;  // Whether the heads are summed before the product, and not after it.
  const Index rows_per_query;
  const TensorView best_keys, best_scores;
  const SelectionSize wanted;

  RankingCall(const Call& call, const Workers& workers)
      : call(call),
        masks(call, workers),
        weights(call.array<float>("head_weights", "bnt")),
        has_relu(call.constant("relu", 0)),
        sums_queries(!has_relu && call.group_size() > 1 && kElementsPerWord == 1),
        rows_per_query(sums_queries ? 1 : call.group_size()),
        best_keys(call.key_lists("best_keys", DType::kInt32)),
        best_scores(call.key_lists("best_scores", DType::kFloat32)),
        wanted(best_keys.width, block_size_of(call), call.keys) {
    require(best_scores.width == best_keys.width, "best_scores", "has the wrong shape");
    require(!call.is_ragged && !call.is_packed() && !masks.depends_on_head(), "best_keys",
            "goes only with a padded batch, and with masks that all heads share");
  }

  static Index block_size_of(const Call& call) {
    const double size = call.constant("block_size", 1);
    require(size >= 1 && size <= INT32_MAX, "block_size", "is out of range");
    return size;
  }
};

// Some queries of one example and key head.
struct QuerySpan {
  Index example, key_head;
  Range queries;
};

class RankingItem {
 public:
  // `selections` has one for each query of the span.
  RankingItem(const RankingCall& pass, const QuerySpan& span, Selection* selections, Scratch& scratch)
      : pass_(pass),
        call_(pass.call),
        band_(pass.masks.band_of(span.example)),
        example_(span.example),
        key_head_(span.key_head),
        span_(span.queries & band_.queries),
        heads_(pass.rows_per_query),
        is_streamed_(call_.queries * heads_ <= kMostStreamedRows),
        selections_(selections),
        key_tiles_(call_, span.example, 0),
        queries_(Panel::allocate(scratch, span.queries.size() * heads_, words_for(call_.query.width))),
        keys_(Panel::allocate_tile(scratch, transposed_rows(call_.key.width))),
        products_(Panel::allocate_tile(scratch, std::max(heads_, kTile))),
        key_scales_(Panel::allocate_tile(scratch, 1)),
        weights_(scratch.allocate(span.queries.size() * heads_ + call_.group_size())) {
    clear(products_, std::max(heads_, kTile));
    for (Index query = span_.begin; query < span_.end; ++query) pack_query(query);
  }

  // Offers the scores of the visible ones among `keys`.
  void run(Range keys) {
    keys = keys & band_.visible_keys(span_);
    const Range tiles = intervals_covering(keys, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile)
      process_key_tile(nth_interval(tile, kTile) & keys, nth_interval(tile + 1, kTile) & keys);
  }

 private:
  // With up to this many rows, packing the keys costs more than transposing them in registers on each use.
  static constexpr Index kMostStreamedRows = kRegisters / 4;

  Index row_of(Index query) const { return (query - span_.begin) * heads_; }

  void pack_query(Index query) {
    const Index group_size = call_.group_size();
    float* const weights = weights_ + row_of(query);
    for (Index head = 0; head < group_size; ++head) {
      const Index at = call_.query_index(example_, key_head_ * group_size + head) + query;
      weights[head] = pass_.weights ? pass_.weights[at] : 1;
    }
    const RowView rows = call_.query.across_heads(example_, key_head_ * group_size, query);
    if (!pass_.sums_queries) return pack_lhs(queries_.from(row_of(query)), rows, group_size);
    sum_rows(queries_[row_of(query)], rows, group_size, weights);
    weights[0] = 1;
  }

  void process_key_tile(Range keys, Range next_keys) {
    bool is_loaded = false;
    const Range tiles = intervals_covering(span_, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range queries = nth_interval(tile, kTile) & span_;
      BitMask visible[kTile];
      const Coverage coverage = pass_.masks.classify_tile(band_, example_, 0, queries, keys, visible);
      if (coverage == Coverage::kEmpty) continue;
      if (coverage == Coverage::kFull) std::fill_n(visible, queries.size(), bits_below(keys.size()));

      // Each step takes as many queries as fill a tile with their heads.
      for (Index first = 0, step = std::max<Index>(kTile / heads_, 1); first < queries.size(); first += step) {
        const Index count = std::min(step, queries.size() - first), row = row_of(queries.begin + first);
        if (std::all_of(visible + first, visible + first + count, [](BitMask bits) { return bits == 0; })) continue;
        if (!std::exchange(is_loaded, true)) load_keys(keys, next_keys);
        is_streamed_ ? stream_products(row, count * heads_) : multiply_packed(row, count * heads_, keys.size());
        for (Index i = 0; i < count; ++i)
          offer(queries.begin + first + i, products_.from(i * heads_), visible[first + i], keys.begin);
      }
    }
  }

  // Finds where the keys lie and reads their scales. Unless they are streamed, it also packs them.
  void load_keys(Range keys, Range next_keys) {
    key_tiles_.advance_to(keys, next_keys);
    const KvTile& tile = key_tiles_.current();
    tile.read_scales(key_scales_, call_.key_scales, {key_head_, key_head_ + 1});
    key_tiles_.next().prefetch_scales(call_.key_scales);
    if (is_streamed_) return;
    pack_rhs_transposed(keys_, tile.rows(call_.key, key_head_, keys.begin), keys.size());
    key_tiles_.next().enqueue_prefetch(call_.key, key_head_, prefetcher_);
  }

  void multiply_packed(Index row, Index rows, Index keys) {
    for (Index first = 0; first < rows; first += kTile) {
      gemm(products_.from(first), untransposed(queries_.from(row + first)), keys_,
           {std::min(kTile, rows - first), keys, call_.query.width}, assign(), prefetcher_);
    }
  }

  void stream_products(Index row, Index rows) {
    const Range head = {key_head_, key_head_ + 1};
    RowStream stream, next;
    stream.start(key_tiles_.current().rows(call_.key, head), kLanes, RowStream::kConsecutive);
    next.start(key_tiles_.next().rows(call_.key, head), kLanes, RowStream::kConsecutive);
    ordered_qk(products_, queries_.from(row), rows, stream, next, 1);
  }

  // Sums one query's `products` over the heads.
  ALWAYS_INLINE void offer(Index query, Panel products, BitMask visible, Index first_key) {
    const float* const weights = weights_ + row_of(query);
    const Vec floor = splat(pass_.has_relu ? 0 : -kInfinity);
    Vec scores[kTile / kLanes] = {};
    for (Index head = 0; head < heads_; ++head) {
      UNROLLED for (int j = 0; j < kTile; j += kLanes) scores[j / kLanes] +=
          max(floor, load(products[head] + j)) * weights[head];
    }
    if (call_.key_scales.data) {  // A cache's scales are never negative, so they may follow the ReLU.
      UNROLLED for (int j = 0; j < kTile; j += kLanes) scores[j / kLanes] *= load(key_scales_[0] + j);
    }
    selections_[query - span_.begin].offer(scores, visible, first_key);
  }

  const RankingCall& pass_;
  const Call& call_;
  const Band band_;
  const Index example_, key_head_;
  const Range span_;
  const Index heads_;  // The rows for each query.
  const bool is_streamed_;
  Selection* const selections_;
  KvTileIterator key_tiles_;
  const Panel queries_, keys_, products_, key_scales_;
  float* const weights_;  // One for each row.
  Prefetcher prefetcher_{2};
  [[maybe_unused]] GemmScope gemm_scope_;
};

// Divides a call into spans of queries, and each span's keys into splits.
struct RankingPlan {
  double cost;
  Index span_size, spans, splits;

  RankingPlan(const RankingCall& pass, const Workers& workers) : pass_(pass) {
    // Selections are mostly touched at their ends, so they may be larger than the cache.
    constexpr Index kSelectionBytes = 4 << 20, kRowsWorthPacking = 4 * kTile, kShortestSplit = 1024;
    constexpr Index kItemsPerThread = 2, kCostOfKeyElement = 12, kCostOfScore = 32;
    const Call& call = pass.call;
    const Index jobs = call.batch * call.key_heads, keys = pass.masks.max_keys_per_query(), width = call.query.width;
    cost =
        double(jobs) * keys * (call.queries * (pass.rows_per_query * width + kCostOfScore) + kCostOfKeyElement * width);
    const Index threads = workers.threads_for(cost);

    const Index most = std::min(call.resident_bytes / 2 / (4 * pass.rows_per_query * words_for(width)),
                                kSelectionBytes / (4 * pass.wanted.words()));
    const Index shared = BlockPartition(call.queries, most, jobs, threads).size;
    const Index size = std::min(most, std::max(shared, ceil_div(kRowsWorthPacking, pass.rows_per_query)));
    span_size = std::min<Index>(std::bit_floor(std::uint64_t(std::max<Index>(size, 1))), call.queries);
    spans = jobs * ceil_div(call.queries, span_size);
    splits = threads == 1 ? 1 : std::min(ceil_div(kItemsPerThread * threads, spans), ceil_div(keys, kShortestSplit));
  }

  // Under a causal mask the last queries have the most work, so they come first.
  QuerySpan span(Index number) const {
    const Call& call = pass_.call;
    const Index jobs = call.batch * call.key_heads, job = number % jobs;
    const Range queries = nth_interval((spans - 1 - number) / jobs, span_size) & Range{0, call.queries};
    return {job / call.key_heads, job % call.key_heads, queries};
  }

  // No block lies in two splits.
  Range keys_of(const QuerySpan& span, Index split) const {
    const Index block_size = pass_.wanted.block_size, unit = kTile % block_size == 0 ? kTile : block_size;
    const Range units = intervals_covering(pass_.masks.band_of(span.example).visible_keys(span.queries), unit);
    return {(units.begin + units.size() * split / splits) * unit,
            (units.begin + units.size() * (split + 1) / splits) * unit};
  }

 private:
  const RankingCall& pass_;
};

void run_ranking(const Call& call, const Workers& workers) {
  const RankingCall pass(call, workers);
  const RankingPlan plan(pass, workers);
  const Index item_words = plan.span_size * pass.wanted.words();

  // The selections of a span's splits outlive their work items, and the item that finishes last merges them.
  const Index shared_items = plan.splits > 1 ? plan.spans * plan.splits : 0;
  const std::unique_ptr<std::int32_t[]> shared_words(new std::int32_t[shared_items * item_words]);
  std::vector<std::vector<Selection>> shared_selections(shared_items);
  std::vector<std::atomic<Index>> finished(shared_items ? plan.spans : 0);

  workers.run(plan.spans * plan.splits, plan.cost, [&](Index item, Scratch& scratch) {
    const Index number = item / plan.splits;
    const QuerySpan span = plan.span(number);
    std::int32_t* const words =
        shared_items ? &shared_words[item * item_words] : scratch.allocate<std::int32_t>(item_words);
    std::vector<Selection> selections;
    for (Index i = 0; i < span.queries.size(); ++i)
      selections.emplace_back(pass.wanted, words + i * pass.wanted.words());
    RankingItem(pass, span, selections.data(), scratch).run(plan.keys_of(span, item % plan.splits));

    if (shared_items) {
      for (Selection& each : selections) each.prune();
      shared_selections[item] = std::move(selections);
      if (++finished[number] < plan.splits) return;
      selections = std::move(shared_selections[number * plan.splits]);
      for (Index split = 1; split < plan.splits; ++split) {
        for (Index i = 0; i < span.queries.size(); ++i)
          selections[i].merge(shared_selections[number * plan.splits + split][i]);
      }
    }
    auto* const buffer = scratch.allocate<std::uint64_t>(2 * pass.wanted.capacity());
    const RowView keys = pass.best_keys.from(span.example, span.key_head, span.queries.begin),
                  scores = pass.best_scores.from(span.example, span.key_head, span.queries.begin);
    for (Index i = 0; i < span.queries.size(); ++i)
      selections[i].finish(keys.row<std::int32_t>(i), scores.row<float>(i), buffer);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
