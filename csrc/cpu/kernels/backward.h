// The backward kernel: one pass over the scores, with five matrix products for each tile. key_block.h has its loops.
#pragma once

#include "cpu/kernels/key_block.h"
#include "cpu/kernels/score_gradient.h"

namespace jax_attn::cpu {
namespace {

class BackwardItem final : public KeyBlockItem {
 public:
  BackwardItem(const BackwardCall& pass, const KeyBlock& block, Scratch& scratch)
      : KeyBlockItem(pass, block, scratch),
        weights_(Panel::allocate_tile(scratch)),
        d_scores_(Panel::allocate_tile(scratch)),
        gradient_(pass, gradients_.d_bias, learned_sums_, scratch) {}

 private:
  void differentiate(const Subtile& subtile, Index key) override {
    const Index rows = subtile.queries.size(), keys = subtile.keys.size(), row = subtile.first_row();
    const float scale = options_.score_transform.scale_of(example_);

    // S = Q K^T and dP = dO V^T, then P and dS in their place
    recompute_qk(call_, subtile, scale, queries_.lhs.from(row), packed_kv_.transposed_keys(key), weights_, prefetcher_);
    gemm(d_scores_, untransposed(d_outputs_.lhs.from(row)), packed_kv_.transposed_values(key), {rows, keys, value_dim_},
         assign(), prefetcher_);
    gradient_.apply(subtile, softmax_, weights_, d_scores_);

    // dV += P^T dO, dK += dS^T Q and dQ += dS K
    gemm(d_values_.from(key), transposed(pack_along_queries(weights_, rows, keys, pack_buffer_)),
         d_outputs_.rhs.from(row / kElementsPerWord), {keys, value_dim_, rows}, add(), prefetcher_);
    gemm(d_keys_.from(key), transposed(pack_along_queries(d_scores_, rows, keys, pack_buffer_)),
         queries_.rhs.from(row / kElementsPerWord), {keys, dim_, rows}, add(scale), prefetcher_);
    gemm(d_queries_.from(row), untransposed(pack_along_keys(d_scores_, rows, keys, pack_buffer_)),
         packed_kv_.key_rows(key), {rows, dim_, keys}, add(gradients_.d_query_omits_scale ? 1 : scale), prefetcher_);
  }

  const Panel weights_, d_scores_;
  ScoreGradient gradient_;
};

void run_backward(const BackwardCall& pass, const Workers& workers) {
  for_each_key_block(pass, workers, /*copies=*/1, /*products=*/5,
                     [&](const KeyBlock& block, const Dependencies& dependencies, Scratch& scratch) {
                       BackwardItem(pass, block, scratch).run(dependencies);
                     });
}

}  // namespace
}  // namespace jax_attn::cpu
