// The tangent (JVP) kernel. For each row it computes the derivative, along one or two directions, of P V and of the sum
// of P. The forward pass's statistics are held fixed, so there is no running maximum and nothing to rescale.
//
// As in the forward kernel, a work item keeps a block of query tiles that share a key head, and loops over the keys. A
// subtile takes five GEMMs for one direction and ten for two, or fewer where tangents are zero.
#pragma once

#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/score_tangents.h"

namespace jax_attn::cpu {
namespace {

struct TangentCall {
  const Call& call;
  const ScoreOptions options;
  const SoftmaxStatistics statistics;
  const Tangents tangents;
  const TensorView t_output;
  float* const t_log_sum_exp;

  TangentCall(const Call& call, const Workers& workers)
      : call(call),
        options(call, workers),
        statistics(call),
        tangents(call, 2),
        t_output(call.tensor("t_output", "btnv")),
        t_log_sum_exp(call.array<float>("t_log_sum_exp", "bnt")) {
    for (const char* name : {"t_output", "t_log_sum_exp"}) call.require_present(name);
  }
};

class TangentItem {
 public:
  TangentItem(const TangentCall& pass, const QueryBlock& block, Scratch& scratch)
      : pass_(pass),
        call_(pass.call),
        tangents_(pass.tangents),
        block_(block),
        band_(pass.options.masks.band_of(block.example)),
        queries_(panels_for(tangents_.query,
                            [&] { return Panel::allocate(scratch, block.rows(), words_for(call_.query.width)); })),
        keys_(
            panels_for(tangents_.key, [&] { return Panel::allocate_tile(scratch, transposed_rows(call_.key.width)); })),
        values_(
            panels_for(tangents_.value, [&] { return Panel::allocate(scratch, words_for(kTile), call_.value.width); })),
        output_accumulator_(Panel::allocate(scratch, block.rows(), call_.value.width)),
        row_sums_(Panel::allocate(scratch, block.rows(), kLanes)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        weights_(scratch.allocate<RecomputedWeights>(block.size())),
        jet_(call_, pass.options, tangents_, scratch) {}

  void run() {
    for (Index index = 0; index < block_.size(); ++index) start(index);
    const Range visible = band_.visible_keys(block_.queries()), key_tiles = intervals_covering(visible, kTile);
    for (Index index = key_tiles.begin; index < key_tiles.end; ++index) {
      process_key_tile(nth_interval(index, kTile) & band_.keys, nth_interval(index + 1, kTile) & visible);
    }
    for (Index index = 0; index < block_.size(); ++index) finish(index);
  }

 private:
  void start(Index index) {
    const auto [head, all] = block_[index];
    const Range queries = all & band_.queries;
    for (DirectionSet set = 0; set < kJetSize; ++set) {
      if (!queries_[set].data) continue;
      pack_lhs(queries_[set].from(index * kTile), tangents_.query[set].from(block_.example, head, all.begin),
               queries.size());
    }
    weights_[index].start(call_, pass_.statistics, {block_.example, head, queries});
    for (const Panel& sums : {output_accumulator_, row_sums_}) clear(sums.from(index * kTile), kTile);
  }

  void finish(Index index) const {
    const auto [head, queries] = block_[index];
    float factors[kTile];
    std::fill_n(factors, kTile, pass_.options.dropout.survivor_scale());
    store_rows(pass_.t_output.from(block_.example, head, queries.begin), output_accumulator_.from(index * kTile),
               queries.size(), factors);
    float* t_log_sum_exp = pass_.t_log_sum_exp + call_.query_index(block_.example, head) + queries.begin;
    write_row_sums(t_log_sum_exp, row_sums_.from(index * kTile), queries.size());
  }

  void process_key_tile(Range keys, Range next_keys) {
    bool is_packed = false;
    for (Index index = 0; index < block_.size(); ++index) {
      const auto [head, queries] = block_[index];
      pass_.options.masks.for_each_subtile(band_, block_.example, head, queries & band_.queries, keys,
                                           [&](const Subtile& subtile) {
                                             if (!std::exchange(is_packed, true)) pack_keys(keys, next_keys);
                                             process_subtile(subtile, index);
                                           });
    }
  }

  void pack_keys(Range keys, Range next) {
    const Index example = block_.example, head = block_.key_head;
    for (DirectionSet set = 0; set < kJetSize; ++set) {
      const TensorView &key = tangents_.key[set], &value = tangents_.value[set];
      if (key.data) pack_rhs_transposed(keys_[set], key.from(example, head, keys.begin), keys.size());
      if (value.data) pack_rhs(values_[set], value.from(example, head, keys.begin), keys.size());
      prefetcher_.enqueue(value, example, head, next);
      prefetcher_.enqueue(key, example, head, next);
    }
  }

  void process_subtile(const Subtile& subtile, Index index) {
    const Index rows = subtile.queries.size(), keys = subtile.keys.size();
    const Index row = index * kTile + subtile.first_row(), column = subtile.first_column();
    jet_.compute(subtile, from(queries_, row), from(keys_, 0, column), prefetcher_);
    scores_to_weights(weights_[index], {subtile.first_row(), subtile.first_row() + rows}, keys);
    // Sum the weights' derivatives after the rounding that the GEMM sees. Python subtracts this sum times the output,
    // and any offset that all values share then cancels.
    add_to_row_sums(row_sums_.from(row), pack_along_keys(jet_.scores[tangents_.all], rows, keys, pack_buffer_), rows,
                    keys);
    for_each_term(
        tangents_.all, jet_.scores, from(values_, column / kElementsPerWord), [&](Panel weights, Panel values) {
          pass_.options.dropout.drop(subtile, weights);
          gemm(output_accumulator_.from(row), untransposed(pack_along_keys(weights, rows, keys, pack_buffer_)), values,
               {rows, call_.value.width, keys}, add(), prefetcher_);
        });
  }

  // In place: turns the scores and their derivatives into the weights and theirs.
  void scores_to_weights(const RecomputedWeights& weights, Range rows, Index keys) const {
    const auto [scores, first, second, second_order] = jet_.scores;
    if (!second.data) {
      return weights.recompute(scores.data, rows, keys, [=, first = first.data](Vec weight, Index i, Index j) {
        const Index at = i * kTile + j;
        store(first + at, weighted(weight, load(first + at)));
      });
    }
    weights.recompute(
        scores.data, rows, keys,
        [=, first = first.data, second = second.data, second_order = second_order.data](Vec weight, Index i, Index j) {
          const Index at = i * kTile + j;
          const Vec a = load(first + at), b = load(second + at);
          store(second_order + at, weighted(weight, a * b + load(second_order + at)));
          store(first + at, weighted(weight, a));
          store(second + at, weighted(weight, b));
        });
  }

  const TangentCall& pass_;
  const Call& call_;
  const Tangents& tangents_;
  const QueryBlock block_;
  const Band band_;
  const Jet<Panel> queries_, keys_, values_;
  const Panel output_accumulator_, row_sums_, pack_buffer_;  // Each row of `row_sums_` is a vector of partial sums.
  RecomputedWeights* const weights_;
  ScoreJet jet_;
  Prefetcher prefetcher_;
  [[maybe_unused]] GemmScope gemm_scope_;
};

void run_tangent(const Call& call, const Workers& workers) {
  const TangentCall pass(call, workers);
  const Index directions = std::popcount(unsigned(pass.tangents.all));
  const Index row_words = (1 + directions) * words_for(call.query.width) + call.value.width + kLanes;
  const double cost = estimate_cost(call, call.batch, call.queries, call.keys, pass.options.masks.max_keys_per_query(),
                                    2.5 * directions);
  for_each_query_block(
      call, workers, row_words, cost,
      [&](const QueryBlock& block, const QueryBlock*, Scratch& scratch) { TangentItem(pass, block, scratch).run(); });
}

}  // namespace
}  // namespace jax_attn::cpu
