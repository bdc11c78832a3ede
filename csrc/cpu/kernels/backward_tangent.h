// The tangent (JVP) of the backward kernel, with the softmax statistics held fixed. By the product rule each of the
// five matrix products becomes two, and S and dP are needed as well: twelve products for each tile, and fewer where
// tangents are zero.
//
// The kernel also serves reverse mode applied to a tangent or backward pass. The order of two derivatives does not
// matter, except inside a user's function, whose program is built for the order in question.
#pragma once

#include "cpu/kernels/key_block.h"
#include "cpu/kernels/score_tangents.h"

namespace jax_attn::cpu {
namespace {

// The tangents of the cotangents dO and d(log-sum-exp). Either may be absent.
struct CotangentTangents {
  const TensorView d_output;
  const float* const d_log_sum_exp;

  explicit CotangentTangents(const Call& call)
      : d_output(Tangents::tensor_in_query_dtype(call, "t1_d_output", "btnv")),
        d_log_sum_exp(call.array<float>("t1_d_log_sum_exp", "bnt")) {}
};

class BackwardTangentItem final : public KeyBlockItem {
 public:
  BackwardTangentItem(const BackwardCall& pass, const Tangents& tangents, const CotangentTangents& upstream,
                      const KeyBlock& block, Scratch& scratch)
      : KeyBlockItem(pass, block, scratch),
        tangents_(tangents),
        upstream_(upstream),
        t_packed_kv_(tangents.key[1], tangents.value[1], block.size, scratch),
        t_queries_(tangents.query[1].data ? PackedRows::allocate(scratch, dim_) : PackedRows{}),
        t_d_outputs_(upstream.d_output.data ? PackedRows::allocate(scratch, value_dim_) : PackedRows{}),
        jet_(call_, options_, tangents, scratch) {
    jet_.context.sums = &learned_sums_;
    for (DirectionSet set : {0, 1}) {
      d_scores_[set] = tangents.score_jvp ? jet_.tile(kGradientTile + set) : Panel::allocate_tile(scratch);
      d_products_[set] = tangents.score_jvp ? jet_.tile(kProductGradientTile + set) : d_scores_[set];
    }
  }

 private:
  void pack_keys(Range keys, Index row) override {
    for (const PackedKeys* each : {&packed_kv_, &t_packed_kv_}) each->pack(example_, key_head_, keys, row);
  }

  void pack_queries(Index head, Range queries) override {
    KeyBlockItem::pack_queries(head, queries);
    const auto pack = [&](const PackedRows& to, const TensorView& from) {
      if (from.data) to.pack(from.from(example_, head, queries.begin), queries.size());
    };
    pack(t_queries_, tangents_.query[1]);
    pack(t_d_outputs_, upstream_.d_output);
    const Index first = call_.query_index(example_, head) + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kExpInterleave); ++i) {
      t_delta_[i] = upstream_.d_log_sum_exp && !softmax_.weights.is_empty(i) ? -upstream_.d_log_sum_exp[first + i] : 0;
    }
  }

  void differentiate(const Subtile& subtile, Index key) override {
    const Index rows = subtile.queries.size(), keys = subtile.keys.size(), row = subtile.first_row();
    const Jet<Panel>& weights = jet_.scores;

    // S and dP = dO V^T, each with its tangent
    jet_.compute(subtile, from({queries_.lhs, t_queries_.lhs}, row),
                 {packed_kv_.transposed_keys(key), t_packed_kv_.transposed_keys(key)}, prefetcher_);
    for (DirectionSet set : {0, 1}) {
      gemm_jets(d_scores_[set], set, from({d_outputs_.lhs, t_d_outputs_.lhs}, row),
                {packed_kv_.transposed_values(key), t_packed_kv_.transposed_values(key)}, {rows, keys, value_dim_}, 1,
                prefetcher_);
      options_.dropout.apply(subtile, d_scores_[set]);
    }

    // P and dS = P (dP - delta), each with its tangent
    differentiate_softmax({row, row + rows}, keys);

    // Backpropagate through the score changes.
    if (tangents_.score_jvp) interpret(gradients_.score_vjp, subtile, jet_.context);
    const Panel d_addends = tangents_.score_jvp ? jet_.tile(kAddendGradientTile) : d_scores_[1];
    if (gradients_.d_bias) add_to_bias_gradient(gradients_.d_bias, subtile, d_addends);
    if (gradients_.d_slopes_by_key)
      options_.score_transform.add_to_slope_gradient(gradients_.d_slopes_by_key, subtile, d_addends);

    // The tangents of dV += P^T dO, dK += dS^T Q and dQ += dS K
    const float factor = jet_.factor_of(example_);
    for_each_term(1, weights, from({d_outputs_.rhs, t_d_outputs_.rhs}, row / kElementsPerWord), [&](Panel a, Panel b) {
      options_.dropout.apply(subtile, a);
      gemm(d_values_.from(key), transposed(pack_along_queries(a, rows, keys, pack_buffer_)), b,
           {keys, value_dim_, rows}, add(), prefetcher_);
    });
    for_each_term(1, d_products_, from({queries_.rhs, t_queries_.rhs}, row / kElementsPerWord), [&](Panel a, Panel b) {
      gemm(d_keys_.from(key), transposed(pack_along_queries(a, rows, keys, pack_buffer_)), b, {keys, dim_, rows},
           add(factor), prefetcher_);
    });
    for_each_term(1, d_products_, Jet<Panel>{packed_kv_.key_rows(key), t_packed_kv_.key_rows(key)},
                  [&](Panel a, Panel b) {
                    gemm(d_queries_.from(row), untransposed(pack_along_keys(a, rows, keys, pack_buffer_)), b,
                         {rows, dim_, keys}, add(factor), prefetcher_);
                  });
  }

  // In place, each with its tangent: turns the scores S into the weights P, and dP into dS.
  void differentiate_softmax(Range rows, Index keys) const {
    float *t_scores = jet_.scores[1].data, *gradients = d_scores_[0].data, *t_gradients = d_scores_[1].data;
    softmax_.weights.recompute(jet_.scores[0].data, rows, keys, [=, this](Vec weight, Index i, Index j) {
      const Index at = i * kTile + j, row = rows.begin + i;
      const Vec t_weight = weighted(weight, load(t_scores + at)),
                dp_minus_delta = load(gradients + at) - softmax_.delta(row);
      store(t_scores + at, t_weight);
      store(gradients + at, weight * dp_minus_delta);
      store(t_gradients + at, t_weight * dp_minus_delta + weight * (load(t_gradients + at) - t_delta_[row]));
    });
  }

  const Tangents& tangents_;
  const CotangentTangents& upstream_;
  const PackedKeys t_packed_kv_;              // The tangents of the block's keys and values.
  const PackedRows t_queries_, t_d_outputs_;  // The tangents of the current step's Q and dO.
  float t_delta_[kTile];
  ScoreJet jet_;  // The current subtile's scores and their tangents.
  Jet<Panel> d_scores_ = {}, d_products_ = {};
};

void run_backward_tangent(const Call& call, const Workers& workers) {
  const BackwardCall pass(call, workers, (1 << kTileNames.size()) - 1);
  const Tangents tangents(call, 1);
  const CotangentTangents upstream(call);
  require(bool(tangents.score_jvp) == bool(pass.gradients.score_vjp), "change_gradients",
          "does not fit `change_tangents`");
  for_each_key_block(pass, workers, /*copies=*/2, /*products=*/12,
                     [&](const KeyBlock& block, const Dependencies& dependencies, Scratch& scratch) {
                       BackwardTangentItem(pass, tangents, upstream, block, scratch).run(dependencies);
                     });
}

}  // namespace
}  // namespace jax_attn::cpu
