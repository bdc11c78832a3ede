// The tangent of the backward kernel, with the statistics held fixed. Each of its five products becomes two by the
// product rule, and two are needed as they were: twelve for each tile, and fewer where tangents are 0.
//
// This also serves reverse mode over either mode: only a user's function can tell the two orders apart.
#pragma once

#include "cpu/kernels/key_block.h"
#include "cpu/kernels/score_tangents.h"

namespace jax_attn::cpu {
namespace {

// The tangents of what the backward pass pulls back. Either may be absent.
struct CotangentTangents {
  const Sequence d_output;
  const float* const d_log_sum_exp;

  explicit CotangentTangents(const Call& call)
      : d_output(Tangents::like_query(call, "t1_d_output", "btnv")),
        d_log_sum_exp(call.array<float>("t1_d_log_sum_exp", "bnt")) {}
};

class BackwardTangentItem final : public KeyBlockItem {
 public:
  BackwardTangentItem(const BackwardCall& whole, const Tangents& tangents, const CotangentTangents& upstream,
                      const KeyBlock& block, Scratch& scratch)
      : KeyBlockItem(whole, block, scratch),
        tangents_(tangents),
        upstream_(upstream),
        t_inputs_(tangents.key[1], tangents.value[1], block.size, scratch),
        t_queries_(tangents.query[1].data ? BothWays::take(scratch, dim_) : BothWays{}),
        t_d_outputs_(upstream.d_output.data ? BothWays::take(scratch, value_dim_) : BothWays{}),
        jet_(call_, options_, tangents, scratch) {
    jet_.context.sums = &learned_;
    for (Directions set : {0, 1}) {
      d_scores_[set] = tangents.of_changes ? jet_.tile(kGradientTile + set) : Panel::take_tile(scratch);
      d_products_[set] = tangents.of_changes ? jet_.tile(kProductGradientTile + set) : d_scores_[set];
    }
  }

 private:
  void pack_keys(Range keys, Index row) override {
    for (const PackedKeys* each : {&inputs_, &t_inputs_}) each->pack(example_, key_head_, keys, row);
  }

  void pack_queries(Index head, Range queries) override {
    KeyBlockItem::pack_queries(head, queries);
    const auto pack = [&](const BothWays& to, const Sequence& from) {
      if (from.data) to.pack(from.from(example_, head, queries.begin), queries.size());
    };
    pack(t_queries_, tangents_.query[1]);
    pack(t_d_outputs_, upstream_.d_output);
    const Index first = call_.head_index(example_, head) * call_.queries + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kChains); ++i) {
      t_delta_[i] = upstream_.d_log_sum_exp && !softmax_.weights.is_empty(i) ? -upstream_.d_log_sum_exp[first + i] : 0;
    }
  }

  void differentiate(const Patch& patch, Index key) override {
    const Index rows = patch.queries.size(), keys = patch.keys.size(), row = patch.first_row();
    const Jet<Panel>& weights = jet_.scores;

    // The jets of S, and of dP = dO V^T
    jet_.compute(patch, from({queries_.by_features, t_queries_.by_features}, row),
                 {inputs_.transposed_keys(key), t_inputs_.transposed_keys(key)}, lookahead_);
    for (Directions set : {0, 1}) {
      multiply_jets(d_scores_[set], set, from({d_outputs_.by_features, t_d_outputs_.by_features}, row),
                    {inputs_.transposed_values(key), t_inputs_.transposed_values(key)}, {rows, keys, value_dim_}, 1,
                    lookahead_);
      options_.dropout.apply(patch, d_scores_[set]);
    }

    // Those of P, and of dS = P (dP - delta)
    differentiate_softmax({row, row + rows}, keys);

    // Back through the score changes.
    if (tangents_.of_changes) interpret(gradients_.through_changes, patch, jet_.context);
    const Panel d_addends = tangents_.of_changes ? jet_.tile(kAddendGradientTile) : d_scores_[1];
    if (gradients_.d_bias) add_to_bias_gradient(gradients_.d_bias, patch, d_addends);
    if (gradients_.d_slopes_by_key)
      options_.changes.add_to_slope_gradient(gradients_.d_slopes_by_key, patch, d_addends);

    // The tangents of dV += P^T dO, dK += dS^T Q and dQ += dS K
    const float factor = jet_.factor_of(example_);
    for_each_term(1, weights, from({d_outputs_.by_rows, t_d_outputs_.by_rows}, row / kPerWord), [&](Panel a, Panel b) {
      options_.dropout.apply(patch, a);
      multiply(d_values_.from(key), transposed(by_rows(a, rows, keys, spare_)), b, {keys, value_dim_, rows}, add(),
               lookahead_);
    });
    for_each_term(1, d_products_, from({queries_.by_rows, t_queries_.by_rows}, row / kPerWord), [&](Panel a, Panel b) {
      multiply(d_keys_.from(key), transposed(by_rows(a, rows, keys, spare_)), b, {keys, dim_, rows}, add(factor),
               lookahead_);
    });
    for_each_term(1, d_products_, Jet<Panel>{inputs_.key_rows(key), t_inputs_.key_rows(key)}, [&](Panel a, Panel b) {
      multiply(d_queries_.from(row), as_is(by_keys(a, rows, keys, spare_)), b, {rows, dim_, keys}, add(factor),
               lookahead_);
    });
  }

  // In place: from the jets of the scores and of the weights' gradients, to those of the weights and the scores'.
  void differentiate_softmax(Range rows, Index keys) const {
    float *t_scores = jet_.scores[1].data, *gradients = d_scores_[0].data, *t_gradients = d_scores_[1].data;
    softmax_.weights.recompute(jet_.scores[0].data, rows, keys, [=, this](Vec weight, Index i, Index j) {
      const Index at = i * kTile + j, row = rows.begin + i;
      const Vec t_weight = weighted(weight, load(t_scores + at)), excess = load(gradients + at) - softmax_.delta(row);
      store(t_scores + at, t_weight);
      store(gradients + at, weight * excess);
      store(t_gradients + at, t_weight * excess + weight * (load(t_gradients + at) - t_delta_[row]));
    });
  }

  const Tangents& tangents_;
  const CotangentTangents& upstream_;
  const PackedKeys t_inputs_;               // For the block.
  const BothWays t_queries_, t_d_outputs_;  // For a step.
  float t_delta_[kTile];
  ScoreJet jet_;  // For a patch.
  Jet<Panel> d_scores_ = {}, d_products_ = {};
};

void run_backward_tangent(const Call& call, const Workers& workers) {
  const BackwardCall whole(call, workers, (1 << kTileNames.size()) - 1);
  const Tangents tangents(call, 1);
  const CotangentTangents upstream(call);
  require(bool(tangents.of_changes) == bool(whole.gradients.through_changes), "change_gradients",
          "does not fit `change_tangents`");
  for_each_key_block(whole, workers, 2, 12, [&](const KeyBlock& block, const Dependencies& order, Scratch& scratch) {
    BackwardTangentItem(whole, tangents, upstream, block, scratch).run(order);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
