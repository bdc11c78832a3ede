// Computes the scores together with their tangents. `HasTangent` says which inputs have a tangent; the others' count as
// 0. For a score_mod, jax_attn/_backends/cuda/mods.py generates
//
//   float score_mod_tangent(const Parameters& p, ModContext context, float score, float t1_score)
#pragma once

#include "attention/score.cuh"

template <class Coords>
class ScoreTangent {
  using Scores = typename Coords::Scores;

 public:
  // Starts to load the bias's tangent. Like `ScoreTransform::start_tile`, it should precede the wait for Q K^T.
  DEVICE ScoreTangent(const Parameters& p, int example, const ScoreTile<Coords>& tile, const Mask& mask)
      : p_(p), example_(example), tile_(tile) {
    if constexpr (HasTangent::kBias) {
      const BiasElement* first = p.t1_bias.data + p.t1_bias_examples[example] * p.t1_bias.batch;
      dispatch_on_edge(tile.info, [&](auto is_edge) {
        bias_.template start_load<is_edge.value>(p, first, tile.coords, mask.query_length, mask.key_length);
      });
    }
  }

  // Runs `ScoreTransform::apply` on `scores`, and turns `tangents` from those of q.k into those of the scores, with no
  // deferred scale. A masked score's tangent may be anything.
  DEVICE void apply(const ScoreTransform& transform, Scores& scores, Scores& tangents, const Mask& mask) const {
    const BiasFragment<Coords> bias = bias_.finish_load();
    const float t_scale = HasTangent::kScales ? p_.t1_scales[example_] : 0;
    transform.apply(scores, tile_, mask, [&](int q, int k, ScoreIntermediates intermediates) {
      float tangent = transform.scale * Coords::at(tangents, q, k);
      if constexpr (HasTangent::kScales) tangent += t_scale * intermediates.product;
      tangent *= intermediates.cap_derivative;
      if constexpr (HasTangent::kBias) tangent += bias.at(q, k);
      if constexpr (HasTangent::kSlopes) {
        tangent -= __ldg(p_.t1_slopes + head_offset(p_, example_, tile_.coords.head(q))) * intermediates.distance;
      }
      if constexpr (Options::kScoreMod) {
        tangent =
            score_mod_tangent(p_, ModContext<Coords>{example_, tile_.coords, q, k}, intermediates.mod_input, tangent);
      }
      Coords::at(tangents, q, k) = tangent;
    });
  }

 private:
  const Parameters& p_;
  const int example_;
  const ScoreTile<Coords>& tile_;
  BiasFragment<Coords> bias_;
};
