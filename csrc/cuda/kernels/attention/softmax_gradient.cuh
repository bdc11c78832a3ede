// The elementwise part of every backward kernel: the weights again, and the scores' gradient.
#pragma once

#include "attention/dropout.cuh"
#include "attention/weights.cuh"

// With what the output's gradient says of the query.
struct RowStatistics : RowWeights {
  float delta;

  static DEVICE RowStatistics load(const Parameters& p, int example, int head, int query) {
    if (query >= p.queries) return {0, kInfinity, 0};
    const int64 index = head_start(p, example, head, p.queries) + query;
    return {__ldg(p.shift + index), __ldg(p.log2_sum + index), __ldg(p.delta + index)};
  }
};

// How far back through the score changes a gradient goes: to what `score_mod` returns, to the bias, or to scale * q.k.
enum class GradientOf { kFunctionResults, kBias, kProducts };

// One tile's way from q.k and dO.v to the weights and the gradient. `statistics(q)` gives a query's RowStatistics.
// The two steps are apart so that the first can run while the tensor cores still work on dO.v.
template <class P, GradientOf kOf = GradientOf::kProducts>
class SoftmaxGradient {
  using Scores = typename P::Scores;
  static constexpr bool kHasSlope =
      kOf == GradientOf::kProducts ? Options::kHasDerivative : kOf == GradientOf::kBias && Options::kScoreMod;

 public:
  DEVICE SoftmaxGradient(const Score& score, const ScoreTile<P>& tile) : score_(score), tile_(tile) {}

  // `scores`: from q.k to the weights, before dropout. `shifted` says, for the whole warp, whether any row has a shift.
  template <class Statistics>
  DEVICE void recompute_weights(Scores& scores, const Mask& mask, Statistics statistics, bool shifted) {
    score_.apply(scores, tile_, mask, [&](int q, int k, ScoreHistory history) {
      if constexpr (kOf == GradientOf::kFunctionResults) P::at(kept_, q, k) = history.function_input;
      if constexpr (kOf == GradientOf::kBias) P::at(kept_, q, k) = history.function_slope;
      if constexpr (kOf == GradientOf::kProducts) P::at(kept_, q, k) = history.function_slope * history.cap_slope;
    });
    ::recompute_weights<P>(scores, score_, statistics, shifted);
  }

  // `gradient`: from dO.v to the one that kOf names. `weights`: dropped out.
  template <class Statistics>
  DEVICE void differentiate(Scores& weights, Scores& gradient, const Parameters& p, int example,
                            Statistics statistics) {
    const Noise<P> noise(p, example, tile_.place);
    P::for_each([&](int q, int k) {
      float &weight = P::at(weights, q, k), &result = P::at(gradient, q, k);
      const bool kept = noise.survives(q, k);
      result = weight * fmaf(kept ? result : 0, survivor_scale(p), -statistics(q).delta);
      if constexpr (kHasSlope) result *= Options::kScoreMod && weight == 0 ? 0 : P::at(kept_, q, k);
      weight = kept ? weight : 0;
    });
  }

  DEVICE const Scores& kept() const { return kept_; }

 private:
  const Score& score_;
  const ScoreTile<P>& tile_;
  Scores kept_;  // The derivative of the changes, which takes no registers where it is 1; or the function's inputs.
};

// Multiplies a warp's fragment of dK or dV by `factor`, and puts exact zeros beyond the key length.
template <class F>
DEVICE void finish_key_gradient(F& gradient, float factor, const Mask& mask, int first_key) {
  const int keys_left = mask.key_length - first_key - lane_row();
  F::for_each([&](int r, int c) { gradient.at(r, c) = F::row_step(r) < keys_left ? gradient.at(r, c) * factor : 0; });
}
