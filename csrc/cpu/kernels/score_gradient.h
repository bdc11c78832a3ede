// The elementwise middle of the backward pass: everything between the GEMMs for S and dP, and those for dQ, dK and dV.
#pragma once

#include "cpu/kernels/gradients.h"

namespace jax_attn::cpu {
namespace {

class ScoreGradient {
 public:
  // `apply` accumulates into `d_bias` and `learned_sums`.
  ScoreGradient(const BackwardCall& pass, const ScoreMatrixView& d_bias, LearnedSums& learned_sums, Scratch& scratch)
      : options_(pass.options),
        score_vjp_(pass.gradients.score_vjp),
        d_bias_(d_bias),
        d_slopes_by_key_(pass.gradients.d_slopes_by_key),
        derivative_(Panel::allocate_tile(scratch)),
        function_inputs_(Panel::allocate_tile(scratch)),
        needs_inputs_(score_vjp_.reads(kScoreTile)) {
    context_.tiles[kScoreTile] = function_inputs_.data;
    context_.sums = &learned_sums;
  }

  // In place: turns `weights` from scale * Q K^T into P, and `d_scores` from dO V^T into the gradient of scale * Q K^T.
  void apply(const Subtile& subtile, const SoftmaxGradient& softmax, Panel weights, Panel d_scores) {
    const Index row = subtile.first_row();

    // P, and dS = P (dO V^T - delta)
    options_.score_transform.apply(subtile, weights, derivative_, needs_inputs_ ? function_inputs_ : Panel{});
    options_.dropout.apply(subtile, d_scores);
    softmax.differentiate(weights.data, d_scores.data, {row, row + subtile.queries.size()}, subtile.keys.size());
    options_.dropout.apply(subtile, weights);

    // Backpropagate through the score changes.
    context_.tiles[kGradientTile] = d_scores.data;
    if (score_vjp_) interpret(score_vjp_, subtile, context_);
    if (d_bias_) add_to_bias_gradient(d_bias_, subtile, d_scores);
    if (d_slopes_by_key_) options_.score_transform.add_to_slope_gradient(d_slopes_by_key_, subtile, d_scores);
    if (options_.score_transform.has_derivative()) {
      transform(subtile, d_scores,
                [derivative = derivative_](Vec x, Index i, Index j) { return x * load(derivative[i] + j); });
    }
  }

 private:
  const ScoreOptions& options_;
  const Program& score_vjp_;
  const ScoreMatrixView& d_bias_;
  float* const d_slopes_by_key_;
  const Panel derivative_, function_inputs_;
  const bool needs_inputs_;
  ProgramContext context_;
};

}  // namespace
}  // namespace jax_attn::cpu
