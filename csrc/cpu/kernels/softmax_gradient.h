// The backward kernels' softmax: from the weights' gradients to the scores'.
#pragma once

#include "cpu/kernels/recomputed.h"

namespace jax_attn::cpu {
namespace {

// What the forward pass and the caller say of each row. `Rows` of jax_attn/_problem/rows.py defines what follows.
struct RowSources {
  const Sequence output, remainder, d_output;  // An output or a remainder without data counts as zeros.
  const float* const d_log_sum_exp;

  explicit RowSources(const Call& call)
      : output(call.sequence("output", "btnv")),
        remainder(call.remainder()),
        d_output(call.sequence("d_output", "btnv")),
        d_log_sum_exp(call.array<float>("d_log_sum_exp", "bnt")) {
    require(d_output.data && d_output.dtype == call.query.dtype, "d_output", "is missing, or has the wrong dtype");
    require(!output.data || output.dtype == call.query.dtype, "output", "has the wrong dtype");
  }
};

// For one tile of queries. A score's gradient is weight * (d_weight - delta).
class SoftmaxGradient {
 public:
  Weights weights;

  void start(const Call& call, const Statistics& statistics, const RowSources& rows, Index example, Index head,
             Range queries) {
    weights.start(call, statistics, example, head, queries);
    // A row's sum of weight * d_weight is d_output . output.
    if (rows.output.data) {
      dot_pairs(delta_, rows.d_output.from(example, head, queries.begin),
                rows.output.from(example, head, queries.begin),
                rows.remainder.data ? rows.remainder.from(example, head, queries.begin) : Rows{}, queries.size());
    } else {
      std::fill_n(delta_, kTile, 0.0f);
    }
    const Index first = call.head_index(example, head) * call.queries + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kChains); ++i) {
      delta_[i] = weights.is_empty(i) ? 0 : delta_[i] - (rows.d_log_sum_exp ? rows.d_log_sum_exp[first + i] : 0);
    }
  }

  float delta(Index row) const { return delta_[row]; }

  // In place, as `Weights::recompute` is: from scores to weights, and from the weights' gradients to the scores'.
  void differentiate(float* scores, float* gradients, Range rows, Index keys) const {
    weights.recompute(scores, rows, keys, [=, delta = delta_ + rows.begin](Vec weight, Index i, Index j) {
      store(gradients + i * kTile + j, weight * (load(gradients + i * kTile + j) - delta[i]));
    });
  }

 private:
  // dots[i] = a[i] . (b[i] + remainder[i]), up to a whole vector of rows.
  static void dot_pairs(float* dots, Rows a, Rows b, Rows remainder, Index rows) {
    with_element(a.dtype, [=]<typename Element>(Element) {
      for (Index first = 0; first < rows; first += kLanes) {
        Vec sums[kLanes] = {};
        for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
          Vec sum{};
          for (Index d = 0; d < a.width; d += kLanes) {
            const Index left = a.width - d;
            Vec whole = read(b.row<Element>(i) + d, left);
            if (remainder.data) whole += read(remainder.row<BFloat16>(i) + d, left);
            sum += read(a.row<Element>(i) + d, left) * whole;
          }
          sums[i - first] = sum;
        }
        store(dots + first, reduce_each<Reduction::kSum>(sums));
      }
    });
  }

  float delta_[kTile];
};

}  // namespace
}  // namespace jax_attn::cpu
