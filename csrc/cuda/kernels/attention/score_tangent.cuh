// The scores with their tangents. `Moving` says which inputs have one, and the rest count as 0. For a user's function,
// jax_attn/_backends/cuda/programs.py writes
//
//   float score_mod_tangent(const Parameters& p, At at, float score, float t1_score)
#pragma once

#include "attention/score.cuh"

template <class P>
class ScoreTangent {
  using Scores = typename P::Scores;

 public:
  // As with `Score::start_tile`, its loads run under the products.
  DEVICE ScoreTangent(const Parameters& p, int example, const ScoreTile<P>& tile, const Mask& mask)
      : p_(p), example_(example), tile_(tile) {
    if constexpr (Moving::kBias) {
      const BiasElement* first = p.t1_bias.data + p.t1_bias_examples[example] * p.t1_bias.batch;
      with_edge_flag(tile.visit, [&](auto edge) {
        bias_.template start<edge.value>(p, first, tile.place, mask.query_length, mask.key_length);
      });
    }
  }

  // `Score::apply`, which also takes `tangents` from those of q.k to those of the scores, in natural units. A hidden
  // score's may be anything.
  DEVICE void apply(const Score& score, Scores& scores, Scores& tangents, const Mask& mask) const {
    const BiasEntries<P> bias = bias_.landed();
    const float t_scale = Moving::kScales ? p_.t1_scales[example_] : 0;
    score.apply(scores, tile_, mask, [&](int q, int k, ScoreHistory history) {
      float tangent = score.scale * P::at(tangents, q, k);
      if constexpr (Moving::kScales) tangent += t_scale * history.product;
      tangent *= history.cap_slope;
      if constexpr (Moving::kBias) tangent += bias.at(q, k);
      if constexpr (Moving::kSlopes) {
        tangent -= __ldg(p_.t1_slopes + head_start(p_, example_, tile_.place.head(q))) * history.distance;
      }
      if constexpr (Options::kScoreMod) {
        tangent = score_mod_tangent(p_, At<P>{example_, tile_.place, q, k}, history.function_input, tangent);
      }
      P::at(tangents, q, k) = tangent;
    });
  }

 private:
  const Parameters& p_;
  const int example_;
  const ScoreTile<P>& tile_;
  BiasEntries<P> bias_;
};
