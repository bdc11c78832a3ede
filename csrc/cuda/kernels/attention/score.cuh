// From q.k to the score: scale, soft cap, bias and ALiBi. No other file knows these.
#pragma once

#include "attention/mask.cuh"

// Whatever the query's type is.
template <class T>
T element_of(const T*);
using BiasElement = decltype(element_of(Parameters{}.bias.data));

// The score changes of one example.
//
// With nothing to add, `apply` leaves the scores in whatever unit is cheapest, and the last factor joins log2(e) in the
// one FMA before each exp2. Otherwise they are in natural units, and may be huge: finfo.min * log2(e) overflows.
class Score {
  static constexpr bool kAdditive = Options::kAdditive;

 public:
  const float scale;

  DEVICE Score(const Parameters& p, int example)
      : scale(Options::kTracedScale ? p.scales[example] : p.scale),
        p_(p),
        example_(example),
        bias_(p.bias, p.bias_examples, example) {}

  // What takes the results of `apply` to natural units. It is positive, so maxima can be taken before it.
  DEVICE float unit() const {
    if constexpr (kAdditive) return 1;
    return Options::kSoftCap ? p_.soft_cap : Options::kTracedScale ? 1 : scale;
  }

  // A result of `apply` in natural units. It is never fused with what follows, so that a row's largest score less the
  // row's maximum is exactly 0.
  DEVICE float natural(float score) const { return kAdditive ? score : __fmul_rn(score, unit()); }

  // Turns products into masked scores. With Options::kHasDerivative, `on_derivative(q, k, value)` must be called once
  // for each score, with the derivative of all the changes after the scale.
  template <bool kEdge, class P, class OnDerivative>
  DEVICE void apply(typename P::Scores& scores, const P& place, const Mask& mask, OnDerivative on_derivative) const {
    const float inner_scale = Options::kSoftCap ? scale * p_.inverse_soft_cap : scale;
    const int64 offset = Options::kOffsets && Options::kAlibi ? p_.offsets[example_] : 0;
    const float origin_distance = offset + place.query_origin() - place.key_origin();
    const Positions<P> at(p_, example_, place);
    auto distance = [&](int q, int k) {
      if constexpr (Options::kPositions) return float(distance_between(at.of_query[q], at.of_key[k]));
      return fabsf(origin_distance + float(place.query_step(q) - P::key_step(k)));
    };

    P::for_each([&](int q, int k) {
      float score = P::at(scores, q, k);
      if constexpr (Options::kSoftCap) {
        score = fast_tanh(score * inner_scale);
        on_derivative(q, k, 1 - score * score);
      }
      // Every rounding is spelled out: the two passes must find the same score, and a compiler may fuse either way.
      const float factor = Options::kSoftCap ? p_.soft_cap : scale;
      if constexpr (Options::kBias) {
        const float bias = to_float<BiasElement>(bias_.read<kEdge>(place, q, k, mask.query_length, mask.key_length));
        score = fmaf(score, factor, bias);
      } else if constexpr (kAdditive || (Options::kTracedScale && !Options::kSoftCap)) {
        score = __fmul_rn(score, factor);
      }
      if constexpr (Options::kAlibi) {
        const float slope = __ldg(p_.slopes + head_start(p_, example_, place.head(q)));
        score = fmaf(-slope, distance(q, k), score);
      }
      P::at(scores, q, k) = score;
    });
    if constexpr (kEdge) mask.apply(scores, place);
  }

  template <bool kEdge, class P>
  DEVICE void apply(typename P::Scores& scores, const P& place, const Mask& mask) const {
    apply<kEdge>(scores, place, mask, [](int, int, float) {});
  }

 private:
  const Parameters& p_;
  const int example_;
  const PerScore<BiasElement, Options::Bias> bias_;
};
