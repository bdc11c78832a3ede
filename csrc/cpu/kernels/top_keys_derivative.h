// The derivatives of `top_keys`. Given two of the three factors of this sum, a call returns its gradient for the third:
//
//   sum over t, h, c of  score_factor[t,c] * gate[t,h,c] * (query_factor[t,h] . key_factor[indices[t,c]])
//
// The gate is 1, or with a ReLU whether query[t,h] . key[indices[t,c]] is positive. Each query's heads are the rows of
// small GEMMs, and tiles of its chosen keys their columns. The factors are not bfloat16, so only float32 builds run it.
#pragma once

#include "cpu/kernels/gathered_gemm.h"
#include "cpu/kernels/gradients.h"
#include "cpu/kernels/group_rows.h"
#include "cpu/kernels/key_lists.h"
#include "cpu/kernels/scheduling.h"

namespace jax_attn::cpu {
namespace {

struct FactorCall {
  enum Factor { kQuery, kKey, kScore };

  const Call& call;
  const Factor result;
  const bool has_relu;
  const Index rows;  // For each query. Without a ReLU all heads have the same gate, and are summed first.
  const TensorView score_factor, query_factor, key_factor;

  explicit FactorCall(const Call& call)
      : call(call),
        result(result_of(call)),
        has_relu(call.constant("relu", 0)),
        rows(has_relu ? call.group_size() : 1),
        score_factor(call.key_lists("score_factor", DType::kFloat32)),
        query_factor(call.tensor("query_factor", "btnd")),
        key_factor(result == kKey ? call.key_sums("d_key", call.key.width) : call.tensor("key_factor", "bskd")) {
    require(score_factor.width == call.indices.width, "score_factor", "has the wrong shape");
    call.require_present("query_factor"), call.require_present(result == kKey ? "d_key" : "key_factor");
    require(call.block_size == 1, "block_size", "is out of range");
    require(!call.reads_kv_cache, "indices", "goes only with plain arrays");
  }

  static Factor result_of(const Call& call) {
    const double number = call.constant("missing_factor", -1);
    require(number >= 0 && number <= int{kScore}, "missing_factor", "is out of range");
    return Factor(int(number));
  }
};

// Every `count`-th stripe of consecutive keys. Early keys are chosen more often under a causal mask, so shares that
// were ranges would be unequal.
struct KeyShare {
  static constexpr int kStripe = 32;
  int number = 0, count = 1;  // `count` is a power of two.

  BitMask lanes_within(Ints keys) const {
    return lanes_in_range(keys & (count - 1) * kStripe, number * kStripe, number * kStripe);
  }
};

// Lists of the entries that name a key of one share, which also leaves out the empty ones.
class ListsOfShare : public KeyLists {
 public:
  ListsOfShare(const Call& call, KeyShare share, Index most_lists, Scratch& scratch)
      : KeyLists(most_lists, call.indices.width, 1, scratch),
        call_(call),
        share_(share),
        entry_at_(scratch.allocate<std::int32_t>(most_lists * call.indices.width)) {}

  void assign(Index example, Index key_head, Range queries) {
    const Index length = call_.indices.width;
    Index end = 0;
    for (lists_ = 0; lists_ < queries.size(); share_starts_[++lists_] = end) {
      const auto* const list = call_.indices.from(example, key_head, queries.begin + lists_).row<std::int32_t>(0);
      for (Index first = 0; first < length; first += kLanes) {
        const Ints keys = load_partial<Ints>(list + first, (length - first) * 4);
        BitMask own = lanes_in_range(keys, 0, call_.keys - 1) & share_.lanes_within(keys) & bits_below(length - first);
        for (; own != 0; own &= own - 1, ++end) {
          entry_at_[end] = first + std::countr_zero(own);
          slots_[end] = list[entry_at_[end]];
        }
      }
    }
  }

  // The index within `indices` of a place's entry.
  Index entry_at(Index place) const { return entry_at_[place]; }

 private:
  const Call& call_;
  const KeyShare share_;
  std::int32_t* const entry_at_;
};

// Takes a batch of queries at a time, so that the prefetches run on from one query's list to the next.
class FactorItem {
 public:
  FactorItem(const FactorCall& pass, Index key_head, KeyShare share, Scratch& scratch)
      : pass_(pass),
        call_(pass.call),
        key_head_(key_head),
        width_(call_.query.width),
        batch_size_(std::clamp<Index>(kMostPlaces / call_.indices.width, 1, kTile)),
        lists_(call_, share, batch_size_, scratch),
        keys_(call_.key, scratch),
        key_factor_(pass.key_factor, scratch),
        queries_(width_, scratch),
        interleaved_factor_(width_, scratch),
        query_factor_(Panel::allocate(scratch, kTile, width_)),
        gates_(Panel::allocate_tile(scratch)),
        terms_(Panel::allocate_tile(scratch)),
        ones_(scratch.allocate(std::max(call_.group_size(), kTile))),
        spare_row_(scratch.allocate(round_up(width_, kLanes))),
        destinations_(
            scratch.allocate<float*>(batch_size_ * (call_.indices.width + kScatteredRows) + kScatterLookAhead)) {
    std::fill_n(ones_, std::max(call_.group_size(), kTile), 1);
    clear(terms_, kTile);
  }

  void run(Index example, Range queries) {
    example_ = example;
    for (Index first = queries.begin; first < queries.end; first += batch_size_) {
      const Range batch = Range{first, first + batch_size_} & queries;
      lists_.assign(example_, key_head_, batch);
      if (pass_.result == FactorCall::kScore) clear(pass_.score_factor.from(example_, key_head_, first), batch.size());
      if (pass_.result == FactorCall::kKey) list_destinations(batch.size());
      for (Index row = 0; row < pass_.rows; row += kTile) {
        push(lists_.first_tile(0));
        next_destination_ = destinations_;
        for (Index list = 0; list < batch.size(); ++list)
          process_query(first + list, list, Range{row, row + kTile} & Range{0, pass_.rows});
      }
    }
  }

 private:
  static constexpr Index kMostPlaces = 1 << 14;

  RowView gather(const TensorView& source, Range places) const {
    return lists_.gather(source, example_, key_head_, places.begin);
  }

  void push(Range places) {
    if (pass_.has_relu) keys_.push(gather(call_.key, places), places.size());
    if (pass_.result != FactorCall::kKey) key_factor_.push(gather(pass_.key_factor, places), places.size());
  }

  void list_destinations(Index lists) {
    float** rows = destinations_;
    for (Index list = 0; list < lists; ++list)
      rows = list_rows(rows, gather(pass_.key_factor, lists_.places(list)), lists_.places(list).size(), spare_row_);
    std::fill_n(rows, kScatterLookAhead, spare_row_);
  }

  // For up to one tile of the query's `rows`.
  void process_query(Index query, Index list, Range rows) {
    const Index first_head = key_head_ * call_.group_size() + rows.begin, count = rows.size();
    float* const scores = pass_.score_factor.from(example_, key_head_, query).row<float>(0);
    const RowView factor = pass_.query_factor.across_heads(example_, first_head, query);
    if (pass_.result == FactorCall::kQuery) {
      clear(query_factor_, round_up(count, kGatheredRows));
    } else {
      if (lists_.places(list).empty()) return;
      pass_.has_relu ? load_rows(query_factor_, factor, count)
                     : sum_rows(query_factor_[0], factor, call_.group_size(), ones_);
    }
    if (pass_.result == FactorCall::kScore) interleaved_factor_.pack(query_factor_.as_rows(width_), count);
    if (pass_.has_relu) queries_.pack(call_.query.across_heads(example_, first_head, query), count);

    lists_.for_each_tile(list, [&](Range places, Range next) {
      push(next);
      if (pass_.has_relu) queries_.multiply(gates_, keys_, 1);
      pass_.result == FactorCall::kScore ? add_scores(scores, places, count) : accumulate(scores, places, count);
    });
    if (pass_.result != FactorCall::kQuery) return;
    if (pass_.has_relu) return store_rows(factor, query_factor_, count);
    store_rows(factor, {query_factor_.data, 0}, call_.group_size());
  }

  // A gate of NaN is open.
  ALWAYS_INLINE Vec gated(Vec x, Index row, Index column) const {
    if (!pass_.has_relu) return x;
    return load(gates_[row] + column) <= 0 ? Vec{} : x;
  }

  void add_scores(float* scores, Range places, Index rows) {
    interleaved_factor_.multiply(terms_, key_factor_, 1);
    float sums[kTile];
    for (Index j = 0; j < places.size(); j += kLanes) {
      Vec sum = {};
      for (Index row = 0; row < rows; ++row) sum += gated(load(terms_[row] + j), row, j);
      store(sums + j, sum);
    }
    for (Index j = 0; j < places.size(); ++j) scores[lists_.entry_at(places.begin + j)] += sums[j];
  }

  // Adds the tile's part to the gradient for the query factor, or to that for the key factor.
  void accumulate(const float* scores, Range places, Index rows) {
    const Index count = places.size();
    float own_scores[kTile] = {};
    for (Index j = 0; j < count; ++j) own_scores[j] = scores[lists_.entry_at(places.begin + j)];
    for (Index row = 0; row < rows; ++row) {
      for (Index j = 0; j < count; j += kLanes) store(terms_[row] + j, gated(load(own_scores + j), row, j));
    }
    if (pass_.result == FactorCall::kQuery) return add_weighted_rows(query_factor_, ones_, terms_, rows, key_factor_);
    add_to_rows(next_destination_, count, width_, terms_, query_factor_, rows, 1);
    next_destination_ += round_up(count, kScatteredRows);
  }

  const FactorCall& pass_;
  const Call& call_;
  const Index key_head_, width_, batch_size_;
  Index example_ = 0;
  ListsOfShare lists_;
  GatheredTile keys_, key_factor_;
  InterleavedRows queries_, interleaved_factor_;
  const Panel query_factor_, gates_, terms_;
  float *const ones_, *const spare_row_;
  float** const destinations_;  // The rows of the key factor's gradient, for the whole batch.
  float** next_destination_ = nullptr;
};

// Work items divide the keys, and each goes in order through all the queries that read them. So no two add to the same
// row, and the order of a key's sum does not depend on their number.
void run_in_key_shares(const FactorCall& pass, const Workers& workers, double cost) {
  constexpr Index kFewestEntries = 32;  // Of a list, in each share. Every share reads all the queries.
  const Call& call = pass.call;
  const SharingExamples sharing(call, pass.key_factor);
  const Index jobs = pass.key_factor.examples.count * call.key_heads;
  const Index wanted =
      std::min(ceil_div(workers.threads_for(cost), jobs), ceil_div(call.indices.width, kFewestEntries));
  const int shares = std::bit_ceil(std::uint64_t(wanted));
  workers.run(jobs * shares, cost, [&](Index item, Scratch& scratch) {
    const Index key_head = item % call.key_heads;
    const KeyShare share = {int(item / jobs), shares};
    const std::span<const Index> examples = sharing.of(item % jobs / call.key_heads);
    for (Index key = share.number * KeyShare::kStripe; key < call.keys; key += shares * KeyShare::kStripe)
      clear(pass.key_factor.from(examples[0], key_head, key), std::min<Index>(KeyShare::kStripe, call.keys - key));
    FactorItem sums(pass, key_head, share, scratch);
    for (const Index example : examples) sums.run(example, {0, call.queries});
  });
}

void run_ranking_derivative(const Call& call, const Workers& workers) {
  constexpr Index kCostOfGathering = 16;
  const FactorCall pass(call);
  const Index jobs = call.batch * call.key_heads;
  const double cost =
      2.0 * jobs * call.queries * call.indices.width * call.query.width * (pass.rows + kCostOfGathering);
  if (pass.result == FactorCall::kKey) return run_in_key_shares(pass, workers, cost);
  const BlockPartition blocks(call.queries, 4 * kTile, jobs, workers.threads_for(cost));
  workers.run(jobs * blocks.count, cost, [&](Index item, Scratch& scratch) {
    FactorItem(pass, item % call.key_heads, {}, scratch)
        .run(item % jobs / call.key_heads, nth_interval(item / jobs, blocks.size) & Range{0, call.queries});
  });
}

}  // namespace
}  // namespace jax_attn::cpu
