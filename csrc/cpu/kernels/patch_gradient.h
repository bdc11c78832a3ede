// All that a backward kernel does to a patch between its first two products and its last three.
#pragma once

#include "cpu/kernels/gradients.h"

namespace jax_attn::cpu {
namespace {

class PatchGradient {
 public:
  // It adds to `d_bias` and to `learned`.
  PatchGradient(const BackwardCall& whole, const PerScore& d_bias, LearnedSums& learned, Scratch& scratch)
      : options_(whole.options),
        through_changes_(whole.gradients.through_changes),
        d_bias_(d_bias),
        d_slopes_by_key_(whole.gradients.d_slopes_by_key),
        derivative_(Panel::take_tile(scratch)),
        function_inputs_(Panel::take_tile(scratch)),
        needs_inputs_(through_changes_.reads(kScoreTile)) {
    context_.tiles[kScoreTile] = function_inputs_.data;
    context_.sums = &learned;
  }

  // In place: from scale * q.k to the weights P, and from dO V^T to the gradient of scale * q.k.
  void apply(const Patch& patch, const SoftmaxGradient& softmax, Panel weights, Panel d_scores) {
    const Index row = patch.first_row();

    // P, and dS = P (dO V^T - delta)
    options_.changes.finish(patch, weights, derivative_, needs_inputs_ ? function_inputs_ : Panel{});
    options_.dropout.apply(patch, d_scores);
    softmax.differentiate(weights.data, d_scores.data, {row, row + patch.queries.size()}, patch.keys.size());
    options_.dropout.apply(patch, weights);

    // Back through the score changes.
    context_.tiles[kGradientTile] = d_scores.data;
    if (through_changes_) interpret(through_changes_, patch, context_);
    if (d_bias_) add_to_bias_gradient(d_bias_, patch, d_scores);
    if (d_slopes_by_key_) options_.changes.add_to_slope_gradient(d_slopes_by_key_, patch, d_scores);
    if (options_.changes.has_derivative()) {
      transform(patch, d_scores, [slope = derivative_](Vec x, Index i, Index j) { return x * load(slope[i] + j); });
    }
  }

 private:
  const Options& options_;
  const Program& through_changes_;
  const PerScore& d_bias_;
  float* const d_slopes_by_key_;
  const Panel derivative_, function_inputs_;
  const bool needs_inputs_;
  Context context_;
};

}  // namespace
}  // namespace jax_attn::cpu
