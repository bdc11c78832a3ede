// The elementwise part of every backward kernel: recomputes P, and computes dS = P * (dP - delta).
#pragma once

#include "attention/dropout.cuh"
#include "attention/weights.cuh"

// A query's softmax statistics, plus delta = rowsum(dO * O) minus the cotangent of its log-sum-exp.
struct BackwardStatistics : SoftmaxStatistics {
  float delta;

  static DEVICE BackwardStatistics load(const Parameters& p, int example, int head, int query) {
    if (query >= p.queries) return {0, kInfinity, 0};
    const int64 index = head_offset(p, example, head, p.queries) + query;
    return {__ldg(p.shift + index), __ldg(p.log2_sum + index), __ldg(p.delta + index)};
  }
};

// How far back through the score transform to differentiate: to the output of `score_mod`, to the bias, or to scale *
// q.k.
enum class GradientOf { kModOutput, kBias, kProducts };

// Computes one tile's P and dS from Q K^T and dP = dO V^T. `statistics(q)` returns a query's BackwardStatistics. There
// are two steps, so that the first can run while the tensor cores still compute dP.
template <class Coords, GradientOf kTarget = GradientOf::kProducts>
class SoftmaxGradient {
  using Scores = typename Coords::Scores;
  static constexpr bool kAppliesDerivative =
      kTarget == GradientOf::kProducts ? Options::kHasDerivative : kTarget == GradientOf::kBias && Options::kScoreMod;

 public:
  DEVICE SoftmaxGradient(const ScoreTransform& transform, const ScoreTile<Coords>& tile)
      : transform_(transform), tile_(tile) {}

  // Turns `scores` from q.k into the weights before dropout. `has_shift` must be warp-uniform, and true if any of the
  // warp's rows has a nonzero shift.
  template <class Statistics>
  DEVICE void recompute_weights(Scores& scores, const Mask& mask, Statistics statistics, bool has_shift) {
    transform_.apply(scores, tile_, mask, [&](int q, int k, ScoreIntermediates intermediates) {
      if constexpr (kTarget == GradientOf::kModOutput) Coords::at(saved_, q, k) = intermediates.mod_input;
      if constexpr (kTarget == GradientOf::kBias) Coords::at(saved_, q, k) = intermediates.mod_derivative;
      if constexpr (kTarget == GradientOf::kProducts) {
        Coords::at(saved_, q, k) = intermediates.mod_derivative * intermediates.cap_derivative;
      }
    });
    ::recompute_weights<Coords>(scores, transform_, statistics, has_shift);
  }

  // Turns `gradient` from dP into the gradient that kTarget names, and applies dropout to `weights`.
  template <class Statistics>
  DEVICE void differentiate(Scores& weights, Scores& gradient, const Parameters& p, int example,
                            Statistics statistics) {
    const DropoutMask<Coords> dropout(p, example, tile_.coords);
    Coords::for_each([&](int q, int k) {
      float &weight = Coords::at(weights, q, k), &result = Coords::at(gradient, q, k);
      const bool is_kept = dropout.keeps(q, k);
      result = weight * fmaf(is_kept ? result : 0, dropout_scale(p), -statistics(q).delta);
      if constexpr (kAppliesDerivative) result *= Options::kScoreMod && weight == 0 ? 0 : Coords::at(saved_, q, k);
      weight = is_kept ? weight : 0;
    });
  }

  DEVICE const Scores& saved() const { return saved_; }

 private:
  const ScoreTransform& transform_;
  const ScoreTile<Coords>& tile_;
  // For kModOutput, the inputs of score_mod. Otherwise the score transform's derivative, which is optimised away if it
  // is 1.
  Scores saved_;
};

// Multiplies a warp's fragment of dK or dV by `factor`, and puts exact zeros beyond the key length.
template <class Frag>
DEVICE void scale_and_mask_key_gradient(Frag& gradient, float factor, const Mask& mask, int first_key) {
  const int keys_left = mask.key_length - first_key - lane_row();
  Frag::for_each(
      [&](int r, int c) { gradient.at(r, c) = Frag::row_offset(r) < keys_left ? gradient.at(r, c) * factor : 0; });
}
