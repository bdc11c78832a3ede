// The backward kernel: five products for each tile, with nothing computed twice.
#pragma once

#include "cpu/kernels/key_block.h"

namespace jax_attn::cpu {
namespace {

class BackwardItem final : public KeyBlockItem {
 public:
  BackwardItem(const BackwardCall& whole, const KeyBlock& block, Scratch& scratch)
      : KeyBlockItem(whole, block, scratch),
        weights_(Panel::take_tile(scratch)),
        d_scores_(Panel::take_tile(scratch)),
        derivative_(Panel::take_tile(scratch)),
        function_inputs_(gradients_.through_changes.reads(kScoreTile) ? Panel::take_tile(scratch) : Panel{}) {
    context_.tiles[kScoreTile] = function_inputs_.data ? function_inputs_.data : spare_.data;
    context_.tiles[kGradientTile] = d_scores_.data;
    context_.sums = &learned_;
  }

 private:
  void differentiate(const Patch& patch, Index key) override {
    const Index rows = patch.queries.size(), keys = patch.keys.size(), row = patch.first_row();
    const float scale = options_.changes.scale_of(example_);

    // P, and dS = P (dO V^T - delta)
    recompute_products(call_, patch, scale, queries_.by_features.from(row), inputs_.transposed_keys(key), weights_,
                       lookahead_);
    options_.changes.finish(patch, weights_, derivative_, function_inputs_);
    multiply(d_scores_, as_is(d_outputs_.by_features.from(row)), inputs_.transposed_values(key),
             {rows, keys, value_dim_}, assign(), lookahead_);
    options_.dropout.apply(patch, d_scores_);
    softmax_.differentiate(weights_.data, d_scores_.data, {row, row + rows}, keys);
    options_.dropout.apply(patch, weights_);

    // Back through the score changes.
    if (gradients_.through_changes) interpret(gradients_.through_changes, patch, context_);
    if (gradients_.d_bias) add_to_bias_gradient(patch, d_scores_);
    if (options_.changes.has_derivative()) {
      transform(patch, d_scores_, [slope = derivative_](Vec x, Index i, Index j) { return x * load(slope[i] + j); });
    }

    // dV += P^T dO, dK += dS^T Q and dQ += dS K
    multiply(d_values_.from(key), transposed(by_rows(weights_, rows, keys, spare_)),
             d_outputs_.by_rows.from(row / kPerWord), {keys, value_dim_, rows}, add(), lookahead_);
    multiply(d_keys_.from(key), transposed(by_rows(d_scores_, rows, keys, spare_)),
             queries_.by_rows.from(row / kPerWord), {keys, dim_, rows}, add(scale), lookahead_);
    multiply(d_queries_.from(row), as_is(by_keys(d_scores_, rows, keys, spare_)), inputs_.key_rows(key),
             {rows, dim_, keys}, add(gradients_.omits_scale ? 1 : scale), lookahead_);
  }

  const Panel weights_, d_scores_, derivative_, function_inputs_;
  Context context_;
};

void run_backward(const Call& call, const Workers& workers) {
  const BackwardCall whole(call, workers, 1 << kScoreTile | 1 << kGradientTile);
  for_each_key_block(whole, workers, 1, 5, [&](const KeyBlock& block, const Dependencies& order, Scratch& scratch) {
    BackwardItem(whole, block, scratch).run(order);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
