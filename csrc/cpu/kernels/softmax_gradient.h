// The backward kernel's softmax: weights from the statistics that the forward pass saved, and the scores' gradients.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// For one tile of queries. A weight is exp(score - largest - log_sum), and its score's gradient is
// weight * (d_weight - delta).
class SoftmaxGradient {
 public:
  void start(const BackwardCall& call, Index example, Index head, Range queries) {
    // A row's sum of weight * d_weight is d_output . output.
    if (call.output.data) {
      dot_pairs(delta_, call.d_output.from(example, head, queries.begin),
                call.output.from(example, head, queries.begin), queries.size());
    } else {
      std::fill_n(delta_, kTile, 0.0f);
    }
    const Index first = call.head_index(example, head) * call.queries + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kChains); ++i) {
      const bool is_empty = i >= queries.size() || call.log_sum[first + i] == -kInfinity;
      largest_[i] = is_empty ? 0 : call.row_max[first + i];
      log_sum_[i] = is_empty ? kInfinity : call.log_sum[first + i];
      delta_[i] = is_empty ? 0 : delta_[i] - (call.d_log_sum_exp ? call.d_log_sum_exp[first + i] : 0);
    }
  }

  // In place, for tiles that start at the first of `rows`: from scores to weights, and from the weights' gradients to
  // the scores'. It spoils their rows up to the next multiple of kChains.
  void differentiate(float* scores, float* gradients, Range rows, Index keys) const {
    for (Index row = rows.begin; row < rows.end; row += kChains) {
      Vec largest[kChains], log_sum[kChains], delta[kChains], weights[kChains];
      UNROLLED for (int i = 0; i < kChains; ++i) {
        largest[i] = splat(largest_[row + i]), log_sum[i] = splat(log_sum_[row + i]), delta[i] = splat(delta_[row + i]);
      }
      for (Index j = 0; j < keys; j += kLanes) {
        UNROLLED for (int i = 0; i < kChains; ++i) weights[i] = load(scores + i * kTile + j) - largest[i] - log_sum[i];
        exp_each(weights);
        UNROLLED for (int i = 0; i < kChains; ++i) {
          store(scores + i * kTile + j, weights[i]);
          store(gradients + i * kTile + j, weights[i] * (load(gradients + i * kTile + j) - delta[i]));
        }
      }
      scores += kChains * kTile, gradients += kChains * kTile;
    }
  }

 private:
  // dots[i] = a[i] . b[i], up to a whole vector of rows.
  static void dot_pairs(float* dots, Rows a, Rows b, Index rows) {
    with_element(a.dtype, [=]<typename Element>(Element) {
      for (Index first = 0; first < rows; first += kLanes) {
        Vec sums[kLanes] = {};
        for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
          Vec sum{};
          for (Index d = 0; d < a.width; d += kLanes) {
            sum += read(a.row<Element>(i) + d, a.width - d) * read(b.row<Element>(i) + d, a.width - d);
          }
          sums[i - first] = sum;
        }
        store(dots + first, reduce_each<Reduction::kSum>(sums));
      }
    });
  }

  float largest_[kTile], log_sum_[kTile], delta_[kTile];
};

}  // namespace
}  // namespace jax_attn::cpu
