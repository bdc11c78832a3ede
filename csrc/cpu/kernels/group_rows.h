// Operations on a GQA group's heads of one query, as the rows of a matrix. `top_keys` sums over those rows.
#pragma once

#include "cpu/kernels/gemm.h"

namespace jax_attn::cpu {
namespace {

// Writes the weighted sum of `count` rows, in float32. Without a ReLU, one product with it replaces one for each head.
void sum_rows(float* to, RowView from, Index count, const float* weights) {
  dispatch_dtype(from.dtype, [=]<typename Element>(Element) {
    for (Index d = 0; d < from.width; d += kLanes) {
      Vec sum = {};
      for (Index i = 0; i < count; ++i) sum += load_as_float(from.row<Element>(i) + d, from.width - d) * weights[i];
      store(to + d, sum);
    }
  });
}

// `gemm` for any number of rows.
void tall_gemm(Panel result, Panel lhs, Panel rhs, GemmShape shape, Prefetcher& prefetcher,
               GemmUpdate update = assign()) {
  for (Index row = 0; row < shape.rows; row += kTile) {
    gemm(result.from(row), untransposed(lhs.from(row)), rhs,
         {std::min(kTile, shape.rows - row), shape.columns, shape.depth}, update, prefetcher);
  }
}

}  // namespace
}  // namespace jax_attn::cpu
