// Sums a GQA group's heads of one query, for `top_keys` and its derivatives.
#pragma once

#include "cpu/kernels/panels.h"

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

}  // namespace
}  // namespace jax_attn::cpu
