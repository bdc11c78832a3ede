// The derivatives of `top_keys`. Given two of the three factors of this sum, a call returns its gradient for the third:
//
//   sum over t, h, c of  score_factor[t,c] * gate[t,h,c] * (query_factor[t,h] . key_factor[indices[t,c]])
//
// The gate is 1, or with a ReLU whether query[t,h] . key[indices[t,c]] is positive. Each query's heads are the rows of
// small GEMMs, and tiles of its chosen keys their columns. The factors are not bfloat16, so only float32 builds run it.
#pragma once

#include "cpu/kernels/group_rows.h"
#include "cpu/kernels/masks.h"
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
        key_factor(call.tensor("key_factor", "bskd")) {
    require(score_factor.width == call.indices.width, "score_factor", "has the wrong shape");
    call.require_present("query_factor"), call.require_present("key_factor");
    require(result != kKey || key_factor.dtype == DType::kFloat32, "key_factor", "has the wrong dtype");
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
  static constexpr int kStripe = 16;
  int number = 0, count = 1;  // `count` is a power of two.

  BitMask lanes_within(Ints keys) const {
    return lanes_in_range(keys & (count - 1) * kStripe, number * kStripe, number * kStripe);
  }
};

// Takes one query after another, and of each list the entries that name a key of one share.
class FactorItem {
 public:
  FactorItem(const FactorCall& pass, Index example, Index key_head, KeyShare share, Scratch& scratch)
      : pass_(pass),
        call_(pass.call),
        example_(example),
        key_head_(key_head),
        share_(share),
        rows_(pass.rows),
        width_(call_.query.width),
        queries_(Panel::allocate(scratch, rows_, width_)),
        query_factor_(Panel::allocate(scratch, rows_, width_)),
        transposed_keys_(Panel::allocate_tile(scratch, transposed_rows(width_))),
        key_rows_(Panel::allocate(scratch, kTile, width_)),
        gates_(Panel::allocate_tile(scratch, rows_)),
        terms_(Panel::allocate_tile(scratch, rows_)),
        ones_(scratch.allocate(call_.group_size())),
        keys_(scratch.allocate<std::int32_t>(pass.call.indices.width + 1)),
        entries_(scratch.allocate<std::int32_t>(pass.call.indices.width + 1)) {
    std::fill_n(ones_, call_.group_size(), 1);
  }

  void run(Range queries) {
    for (Index query = queries.begin; query < queries.end; ++query) process_query(query);
  }

 private:
  void process_query(Index query) {
    const Index count = find_entries(query), first_head = key_head_ * call_.group_size();
    float* const scores = pass_.score_factor.from(example_, key_head_, query).row<float>(0);
    const RowView factor = pass_.query_factor.across_heads(example_, first_head, query);
    prefetch_keys(Range{0, kTile} & Range{0, count});
    if (pass_.result == FactorCall::kScore) std::fill_n(scores, call_.indices.width, 0);
    if (pass_.result == FactorCall::kQuery) {
      clear(query_factor_, rows_);
    } else if (count > 0) {
      pass_.has_relu ? load_rows(query_factor_, factor, rows_)
                     : sum_rows(query_factor_[0], factor, call_.group_size(), ones_);
    }
    if (pass_.has_relu && count > 0) load_rows(queries_, call_.query.across_heads(example_, first_head, query), rows_);

    for (Index first = 0; first < count; first += kTile) {
      const Range tile = Range{first, first + kTile} & Range{0, count};
      prefetch_keys(Range{tile.end, tile.end + kTile} & Range{0, count});
      if (pass_.has_relu) multiply_by_keys(gates_, queries_, call_.key, tile);
      pass_.result == FactorCall::kScore ? write_scores(scores, tile) : accumulate(scores, tile);
    }
    if (pass_.result == FactorCall::kQuery)
      store_rows(factor, {query_factor_.data, pass_.has_relu ? query_factor_.stride : 0}, call_.group_size());
  }

  // Collects the entries whose key is one of this item's, which also leaves out the empty ones.
  Index find_entries(Index query) {
    const auto* const list = call_.indices.from(example_, key_head_, query).row<std::int32_t>(0);
    Index count = 0;
    for (Index first = 0, length = call_.indices.width; first < length; first += kLanes) {
      const Ints keys = load_partial<Ints>(list + first, (length - first) * 4);
      BitMask own = lanes_in_range(keys, 0, call_.keys - 1) & share_.lanes_within(keys) & bits_below(length - first);
      for (; own != 0; own &= own - 1, ++count) {
        entries_[count] = first + std::countr_zero(own);
        keys_[count] = list[entries_[count]];
      }
    }
    return count;
  }

  RowView rows_of(const TensorView& keys, Range tile) const { return keys.at(example_, key_head_, keys_ + tile.begin); }

  void prefetch_keys(Range tile) {
    prefetcher_.issue_all();
    if (tile.empty()) return;
    if (pass_.has_relu) prefetcher_.enqueue(rows_of(call_.key, tile), tile.size());
    if (!pass_.has_relu || pass_.key_factor.data != call_.key.data)
      prefetcher_.enqueue(rows_of(pass_.key_factor, tile), tile.size());
  }

  void multiply_by_keys(Panel products, Panel queries, const TensorView& keys, Range tile) {
    pack_rhs_transposed(transposed_keys_, rows_of(keys, tile), tile.size());
    tall_gemm(products, queries, transposed_keys_, {rows_, tile.size(), width_}, prefetcher_);
  }

  // A gate of NaN is open.
  ALWAYS_INLINE Vec gated(Vec x, Index row, Index column) const {
    if (!pass_.has_relu) return x;
    return load(gates_[row] + column) <= 0 ? Vec{} : x;
  }

  void write_scores(float* scores, Range tile) {
    multiply_by_keys(terms_, query_factor_, pass_.key_factor, tile);
    float sums[kTile];
    for (Index j = 0; j < tile.size(); j += kLanes) {
      Vec sum = {};
      for (Index row = 0; row < rows_; ++row) sum += gated(load(terms_[row] + j), row, j);
      store(sums + j, sum);
    }
    for (Index j = 0; j < tile.size(); ++j) scores[entries_[tile.begin + j]] = sums[j];
  }

  // Adds the tile's part to the gradient for the query factor, or to that for the key factor.
  void accumulate(const float* scores, Range tile) {
    const Index count = tile.size();
    float own_scores[kTile] = {};
    for (Index j = 0; j < count; ++j) own_scores[j] = scores[entries_[tile.begin + j]];
    for (Index row = 0; row < rows_; ++row) {
      for (Index j = 0; j < count; j += kLanes) store(terms_[row] + j, gated(load(own_scores + j), row, j));
    }

    const RowView factor = rows_of(pass_.key_factor, tile);
    if (pass_.result == FactorCall::kQuery) {
      load_rows(key_rows_, factor, count);
      return tall_gemm(query_factor_, terms_, key_rows_, {rows_, width_, count}, prefetcher_, add());
    }
    gemm(key_rows_, transposed(terms_), query_factor_, {count, width_, rows_}, assign(), prefetcher_);
    for (Index j = 0; j < count; ++j) {
      float* const sums = factor.row<float>(j);
      for (Index d = 0; d < width_; d += kLanes)
        store_from_float(sums + d, load_as_float(sums + d, width_ - d) + load(key_rows_[j] + d), width_ - d);
    }
  }

  const FactorCall& pass_;
  const Call& call_;
  const Index example_, key_head_;
  const KeyShare share_;
  const Index rows_, width_;
  const Panel queries_, query_factor_, transposed_keys_, key_rows_, gates_, terms_;
  float* const ones_;
  std::int32_t *const keys_, *const entries_;  // What `find_entries` found: the keys, and their places in the list.
  Prefetcher prefetcher_{4};
};

// Work items divide the keys, and each goes through all the queries in order. So no two add to the same row, and the
// order of a key's sum does not depend on their number.
void run_in_key_shares(const FactorCall& pass, const Workers& workers, double cost) {
  constexpr Index kFewestEntries = 32;  // Of a list, in each share. Every share reads all the queries.
  const Call& call = pass.call;
  const Index jobs = call.batch * call.key_heads;
  const Index wanted =
      std::min(ceil_div(workers.threads_for(cost), jobs), ceil_div(call.indices.width, kFewestEntries));
  const int shares = std::bit_ceil(std::uint64_t(wanted));
  workers.run(jobs * shares, cost, [&](Index item, Scratch& scratch) {
    const Index example = item % jobs / call.key_heads, key_head = item % call.key_heads;
    const KeyShare share = {int(item / jobs), shares};
    for (Index key = share.number * KeyShare::kStripe; key < call.keys; key += shares * KeyShare::kStripe)
      clear(pass.key_factor.from(example, key_head, key), std::min<Index>(KeyShare::kStripe, call.keys - key));
    FactorItem(pass, example, key_head, share, scratch).run({0, call.queries});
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
    FactorItem(pass, item % jobs / call.key_heads, item % call.key_heads, {}, scratch)
        .run(nth_interval(item / jobs, blocks.size) & Range{0, call.queries});
  });
}

}  // namespace
}  // namespace jax_attn::cpu
