// The backward kernel's softmax: weights from the statistics that the forward pass saved, and the scores' gradients.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// What the forward pass and the caller say of each row. `Rows` of jax_attn/_problem/rows.py defines what follows.
struct RowSources {
  const Sequence output, d_output;  // An output without data counts as zeros.
  const float *const row_max, *const row_sum, *const d_log_sum_exp;

  explicit RowSources(const Call& call)
      : output(call.sequence("output", "btnv")),
        d_output(call.sequence("d_output", "btnv")),
        row_max(call.array<float>("row_max", "bnt")),
        row_sum(call.array<float>("row_sum", "bnt")),
        d_log_sum_exp(call.array<float>("d_log_sum_exp", "bnt")) {
    for (const char* name : {"d_output", "row_max", "row_sum"}) call.require_present(name);
    require(d_output.dtype == call.query.dtype, "d_output", "has the wrong dtype");
  }
};

// For one tile of queries. A weight is exp(score - largest) / row_sum, and its score's gradient is
// weight * (d_weight - delta).
class SoftmaxGradient {
 public:
  void start(const Call& call, const RowSources& rows, Index example, Index head, Range queries) {
    // A row's sum of weight * d_weight is d_output . output.
    if (rows.output.data) {
      dot_pairs(delta_, rows.d_output.from(example, head, queries.begin),
                rows.output.from(example, head, queries.begin), queries.size());
    } else {
      std::fill_n(delta_, kTile, 0.0f);
    }
    const Index first = call.head_index(example, head) * call.queries + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kChains); ++i) {
      const bool is_empty = i >= queries.size() || rows.row_sum[first + i] == 0;
      largest_[i] = is_empty ? kInfinity : rows.row_max[first + i];
      inverse_sum_[i] = is_empty ? 0 : 1 / rows.row_sum[first + i];
      delta_[i] = is_empty ? 0 : delta_[i] - (rows.d_log_sum_exp ? rows.d_log_sum_exp[first + i] : 0);
    }
  }

  // In place, for tiles that start at the first of `rows`: from scores to weights, and from the weights' gradients to
  // the scores'. It spoils their rows up to the next multiple of kChains.
  void differentiate(float* scores, float* gradients, Range rows, Index keys) const {
    for (Index row = rows.begin; row < rows.end; row += kChains) {
      Vec largest[kChains], inverse_sum[kChains], delta[kChains], weights[kChains];
      UNROLLED for (int i = 0; i < kChains; ++i) {
        largest[i] = splat(largest_[row + i]), delta[i] = splat(delta_[row + i]);
        inverse_sum[i] = splat(inverse_sum_[row + i]);
      }
      for (Index j = 0; j < keys; j += kLanes) {
        UNROLLED for (int i = 0; i < kChains; ++i) weights[i] = load(scores + i * kTile + j) - largest[i];
        exp_each(weights);
        UNROLLED for (int i = 0; i < kChains; ++i) {
          weights[i] *= inverse_sum[i];
          store(scores + i * kTile + j, weights[i]);
          store(gradients + i * kTile + j, weights[i] * (load(gradients + i * kTile + j) - delta[i]));
        }
      }
      scores += kChains * kTile, gradients += kChains * kTile;
    }
  }

 private:
  // dots[i] = a[i] . b[i], up to a whole vector of rows. `b` is in the dtype of `a`, or in float32.
  static void dot_pairs(float* dots, Rows a, Rows b, Index rows) {
    const bool is_wide = b.dtype == DType::kFloat32;
    with_element(a.dtype, [=]<typename Element>(Element) {
      for (Index first = 0; first < rows; first += kLanes) {
        Vec sums[kLanes] = {};
        for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
          Vec sum{};
          for (Index d = 0; d < a.width; d += kLanes) {
            const Index left = a.width - d;
            sum += read(a.row<Element>(i) + d, left) *
                   (is_wide ? read(b.row<float>(i) + d, left) : read(b.row<Element>(i) + d, left));
          }
          sums[i - first] = sum;
        }
        store(dots + first, reduce_each<Reduction::kSum>(sums));
      }
    });
  }

  float largest_[kTile], inverse_sum_[kTile], delta_[kTile];
};

}  // namespace
}  // namespace jax_attn::cpu
