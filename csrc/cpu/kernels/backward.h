// The backward kernel: five products for each tile, with nothing computed twice.
#pragma once

#include "cpu/kernels/key_block.h"
#include "cpu/kernels/patch_gradient.h"

namespace jax_attn::cpu {
namespace {

class BackwardItem final : public KeyBlockItem {
 public:
  BackwardItem(const BackwardCall& whole, const KeyBlock& block, Scratch& scratch)
      : KeyBlockItem(whole, block, scratch),
        weights_(Panel::take_tile(scratch)),
        d_scores_(Panel::take_tile(scratch)),
        gradient_(whole, gradients_.d_bias, learned_, scratch) {}

 private:
  void differentiate(const Patch& patch, Index key) override {
    const Index rows = patch.queries.size(), keys = patch.keys.size(), row = patch.first_row();
    const float scale = options_.changes.scale_of(example_);

    // S = Q K^T and dP = dO V^T, and from those P and dS
    recompute_products(call_, patch, scale, queries_.by_features.from(row), inputs_.transposed_keys(key), weights_,
                       lookahead_);
    multiply(d_scores_, as_is(d_outputs_.by_features.from(row)), inputs_.transposed_values(key),
             {rows, keys, value_dim_}, assign(), lookahead_);
    gradient_.apply(patch, softmax_, weights_, d_scores_);

    // dV += P^T dO, dK += dS^T Q and dQ += dS K
    multiply(d_values_.from(key), transposed(by_rows(weights_, rows, keys, spare_)),
             d_outputs_.by_rows.from(row / kPerWord), {keys, value_dim_, rows}, add(), lookahead_);
    multiply(d_keys_.from(key), transposed(by_rows(d_scores_, rows, keys, spare_)),
             queries_.by_rows.from(row / kPerWord), {keys, dim_, rows}, add(scale), lookahead_);
    multiply(d_queries_.from(row), as_is(by_keys(d_scores_, rows, keys, spare_)), inputs_.key_rows(key),
             {rows, dim_, keys}, add(gradients_.omits_scale ? 1 : scale), lookahead_);
  }

  const Panel weights_, d_scores_;
  PatchGradient gradient_;
};

void run_backward(const BackwardCall& whole, const Workers& workers) {
  for_each_key_block(whole, workers, 1, 5, [&](const KeyBlock& block, const Dependencies& order, Scratch& scratch) {
    BackwardItem(whole, block, scratch).run(order);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
