// The softmax's backward step: dS = P (dP - delta).
#pragma once

#include "cpu/kernels/recompute.h"

namespace jax_attn::cpu {
namespace {

// The inputs for delta = dO . O - d(log-sum-exp), one number for each row. jax_attn/_problem/rows.py has the
// definition.
struct DeltaInputs {
  const TensorView output, remainder, d_output;  // An output or a remainder without data counts as zeros.
  const float* const d_log_sum_exp;

  explicit DeltaInputs(const Call& call)
      : output(call.tensor("output", "btnv")),
        remainder(call.remainder()),
        d_output(call.tensor("d_output", "btnv")),
        d_log_sum_exp(call.array<float>("d_log_sum_exp", "bnt")) {
    require(d_output.data && d_output.dtype == call.query.dtype, "d_output", "is missing, or has the wrong dtype");
    require(!output.data || output.dtype == call.query.dtype, "output", "has the wrong dtype");
  }
};

// Holds the statistics and delta of the rows of one tile.
class SoftmaxGradient {
 public:
  RecomputedWeights weights;

  void start(const Call& call, const SoftmaxStatistics& statistics, const DeltaInputs& inputs, const TileRows& rows) {
    weights.start(call, statistics, rows);
    // A row's sum of P * dP equals dO . O.
    const Index first = rows.first_index(call), stride = rows.index_stride(call), count = rows.size();
    if (inputs.output.data) {
      row_dots(delta_, rows.in(inputs.d_output), rows.in(inputs.output),
               inputs.remainder.data ? rows.in(inputs.remainder) : RowView{}, count);
    } else {
      std::fill_n(delta_, kTile, 0.0f);
    }
    for (Index i = 0; i < round_up(count, kExpInterleave); ++i) {
      delta_[i] =
          weights.is_empty(i) ? 0 : delta_[i] - (inputs.d_log_sum_exp ? inputs.d_log_sum_exp[first + i * stride] : 0);
    }
  }

  float delta(Index row) const { return delta_[row]; }

  // In place: turns `scores` into P, and `gradients` from dP into dS. Rows are padded as in
  // `RecomputedWeights::recompute`.
  void differentiate(float* scores, float* gradients, Range rows, Index keys) const {
    weights.recompute(scores, rows, keys, [=, delta = delta_ + rows.begin](Vec weight, Index i, Index j) {
      store(gradients + i * kTile + j, weight * (load(gradients + i * kTile + j) - delta[i]));
    });
  }

 private:
  // dots[i] = a[i] . (b[i] + remainder[i]). It writes the number of rows rounded up to kLanes.
  static void row_dots(float* dots, RowView a, RowView b, RowView remainder, Index rows) {
    dispatch_dtype(a.dtype, [=]<typename Element>(Element) {
      for (Index first = 0; first < rows; first += kLanes) {
        Vec sums[kLanes] = {};
        for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
          Vec sum{};
          for (Index d = 0; d < a.width; d += kLanes) {
            const Index remaining = a.width - d;
            Vec precise_b = load_as_float(b.row<Element>(i) + d, remaining);
            if (remainder.data) precise_b += load_as_float(remainder.row<BFloat16>(i) + d, remaining);
            sum += load_as_float(a.row<Element>(i) + d, remaining) * precise_b;
          }
          sums[i - first] = sum;
        }
        store(dots + first, reduce_rows<Reduction::kSum>(sums));
      }
    });
  }

  float delta_[kTile];
};

}  // namespace
}  // namespace jax_attn::cpu
