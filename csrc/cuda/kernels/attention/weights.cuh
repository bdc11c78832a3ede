// Recomputes the attention weights from the forward pass's row statistics, for the backward and tangent kernels.
#pragma once

#include "attention/score.cuh"

// One query's softmax statistics: weight = exp2((score - shift) * log2(e) - log2_sum). For a query beyond the array,
// `load` returns statistics that make all its weights 0.
struct SoftmaxStatistics {
  float shift;     // The row's maximum, or 0 if that is small enough to be folded into `log2_sum`.
  float log2_sum;  // +inf in a fully masked row.

  static DEVICE SoftmaxStatistics load(const Parameters& p, int example, int head, int query) {
    if (query >= p.queries) return {0, kInfinity};
    const int64 index = head_offset(p, example, head, p.queries) + query;
    return {__ldg(p.shift + index), __ldg(p.log2_sum + index)};
  }
};

// Turns the results of `ScoreTransform::apply` into the weights before dropout. `statistics(q)` returns a query's
// SoftmaxStatistics. `has_shift` must be warp-uniform, and true if any of the warp's rows has a nonzero shift.
template <class Coords, class Statistics>
DEVICE void recompute_weights(typename Coords::Scores& scores, const ScoreTransform& transform, Statistics statistics,
                              bool has_shift) {
  auto exponentiate = [&](auto exponent) {
    Coords::for_each(
        [&](int q, int k) { Coords::at(scores, q, k) = fast_exp2(exponent(Coords::at(scores, q, k), statistics(q))); });
  };
  if (Options::kAdditive || Options::kSplitTf32 || has_shift) {
    exponentiate(
        [&](float x, SoftmaxStatistics row) { return fmaf(transform.to_logit(x) - row.shift, kLog2E, -row.log2_sum); });
  } else {
    exponentiate(
        [&](float x, SoftmaxStatistics row) { return fmaf(x, transform.deferred_scale() * kLog2E, -row.log2_sum); });
  }
}
