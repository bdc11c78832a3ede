// The arguments of a GEMM, whichever instructions compute it.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/prefetch.h"

namespace jax_attn::cpu {
namespace {

// The left operand is transposed by swapping its strides, of which one is always 1.
struct LhsOperand {
  const float* data;
  Index row_stride, depth_stride;
};

LhsOperand untransposed(Panel panel) { return {panel.data, panel.stride, 1}; }
LhsOperand transposed(Panel panel) { return {panel.data, 1, panel.stride}; }

// How the product p is combined with the result's old value r, like BLAS's alpha and beta.
struct GemmUpdate {
  enum Kind { kAssign, kAdd, kRescale } kind;
  float factor;
  const float* row_factors;

  // Calls `write(combine)`, where `combine(p, address of r, row)` returns a vector's new value.
  template <typename Write>
  ALWAYS_INLINE void apply(Write write) const {
    if (kind == kAssign) {
      write([factor = factor](Vec sum, const float*, Index) { return sum * factor; });
    } else if (kind == kAdd) {
      write([factor = splat(factor)](Vec sum, const float* old, Index) {
        return fused_multiply_add(sum, factor, load(old));
      });
    } else {
      write([factors = row_factors](Vec sum, const float* old, Index row) {
        return fused_multiply_add(load(old), splat(factors[row]), sum);
      });
    }
  }
};

GemmUpdate assign(float factor = 1) { return {GemmUpdate::kAssign, factor, nullptr}; }  // r = factor * p
GemmUpdate add(float factor = 1) { return {GemmUpdate::kAdd, factor, nullptr}; }        // r += factor * p
// r = factors[row] * r + p
GemmUpdate rescale_and_add(const float* factors) { return {GemmUpdate::kRescale, 1, factors}; }

struct GemmShape {
  // M, N and K, in elements. There are at most kTile rows. The columns are rounded up to whole vectors.
  Index rows, columns, depth;
};

// The depth is blocked by this many words, which keeps the right operand in the L1 cache and limits rounding error.
constexpr Index kBlockDepth = kLanes == 16 ? 64 : 128;

// Calls `multiply(lhs, rhs, words, update)` for each block of the `depth`. Later blocks add to the first one's result.
template <typename Multiply>
ALWAYS_INLINE void for_each_depth_block(LhsOperand lhs, Panel rhs, Index depth, GemmUpdate update, Multiply multiply) {
  for (Index word = 0, words = words_for(depth); word < words; word += kBlockDepth) {
    multiply({lhs.data + word * lhs.depth_stride, lhs.row_stride, lhs.depth_stride}, rhs.from(word),
             std::min(kBlockDepth, words - word), word == 0 ? update : add(update.factor));
  }
}

}  // namespace
}  // namespace jax_attn::cpu
