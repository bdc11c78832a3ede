// How the kernels of derivatives find the weights again.
#pragma once

#include "attention/score.cuh"

// What the forward pass says of one query. Beyond the array it makes the weights vanish.
// A weight is exp2((score - shift) * log2(e) - log2_sum).
struct RowWeights {
  float shift;     // The row's maximum; or 0, where that is small enough to be part of `log2_sum`.
  float log2_sum;  // +inf in a row with nothing to attend to.

  static DEVICE RowWeights load(const Parameters& p, int example, int head, int query) {
    if (query >= p.queries) return {0, kInfinity};
    const int64 index = head_start(p, example, head, p.queries) + query;
    return {__ldg(p.shift + index), __ldg(p.log2_sum + index)};
  }
};

// From the results of `Score::apply` to the weights, before dropout. `statistics(q)` gives a query's RowWeights, and
// `shifted` says, for the whole warp, whether any row has a shift.
template <class P, class Statistics>
DEVICE void recompute_weights(typename P::Scores& scores, const Score& score, Statistics statistics, bool shifted) {
  auto exponentiate = [&](auto exponent) {
    P::for_each([&](int q, int k) { P::at(scores, q, k) = fast_exp2(exponent(P::at(scores, q, k), statistics(q))); });
  };
  if (Options::kAdditive || shifted) {
    exponentiate([&](float x, RowWeights row) { return fmaf(score.natural(x) - row.shift, kLog2E, -row.log2_sum); });
  } else {
    exponentiate([&](float x, RowWeights row) { return fmaf(x, score.unit() * kLog2E, -row.log2_sum); });
  }
}
