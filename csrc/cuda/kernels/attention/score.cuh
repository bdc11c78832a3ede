// From q.k to the score: scale, soft cap, bias, ALiBi and the user's function. No other file knows these.
#pragma once

#include "attention/walk.cuh"

// Where a thread's scores lie in the tile that is being visited, and what it is loading for them.
template <class P>
struct ScoreTile {
  const Visit visit;
  const P place;
  BiasEntries<P> bias;
  MaskBits<P> dense_mask;

  DEVICE ScoreTile(Visit visit, const P& place) : visit(visit), place(place) {}
};

// ALiBi's |p - j|, for each of a thread's scores.
template <class P>
class Distances {
 public:
  DEVICE Distances(const Parameters& p, int example, const P& place)
      : place_(place),
        of_origins_(int64(Options::kOffsets && Options::kAlibi ? p.offsets[example] : 0) + place.query_origin() -
                    place.key_origin()),
        positions_(p, p.query_positions, p.key_positions, example, place) {}

  DEVICE float at(int q, int k) const {
    if constexpr (Options::kPositions) return float(distance_between(positions_.of_query[q], positions_.of_key[k]));
    return fabsf(of_origins_ + float(place_.query_step(q) - P::key_step(k)));
  }

 private:
  const P& place_;
  const float of_origins_;
  const PerToken<Options::kPositions && Options::kAlibi, P> positions_;
};

// What the kernels of derivatives need to know of how one score came about.
struct ScoreHistory {
  float product, cap_slope = 1, distance = 0, function_input = 0, function_slope = 1;
};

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
        bias_(Options::kBias ? p.bias.data + p.bias_examples[example] * p.bias.batch : nullptr) {}

  // A kernel calls this before it waits for a tile's products, so that the loads run under them.
  template <class P>
  DEVICE ScoreTile<P> start_tile(Visit visit, const P& place, const Mask& mask) const {
    ScoreTile<P> tile(visit, place);
    with_edge_flag(visit, [&](auto edge) {
      if constexpr (Options::kBias)
        tile.bias.template start<edge.value>(p_, bias_, place, mask.query_length, mask.key_length);
      if constexpr (edge.value) mask.start_loads(tile.dense_mask, place);
    });
    return tile;
  }

  // What takes the results of `apply` to natural units. It is positive, so maxima can be taken before it.
  DEVICE float unit() const {
    if constexpr (kAdditive) return 1;
    return Options::kSoftCap ? p_.soft_cap : Options::kTracedScale ? 1 : scale;
  }

  // A result of `apply` in natural units. It is never fused with what follows, so that a row's largest score less the
  // row's maximum is exactly 0.
  DEVICE float natural(float score) const { return kAdditive ? score : __fmul_rn(score, unit()); }

  // Turns products into masked scores. It calls `on_history(q, k, history)` once for each.
  template <class P, class OnHistory>
  DEVICE void apply(typename P::Scores& scores, const ScoreTile<P>& tile, const Mask& mask,
                    OnHistory on_history) const {
    change(scores, tile.place, tile.bias.landed(), on_history);
    if (tile.visit.edge) mask.apply(scores, tile.place, tile.dense_mask);
  }

  template <class P>
  DEVICE void apply(typename P::Scores& scores, const ScoreTile<P>& tile, const Mask& mask) const {
    apply(scores, tile, mask, [](int, int, ScoreHistory) {});
  }

 private:
  template <class P, class OnHistory>
  DEVICE void change(typename P::Scores& scores, const P& place, const BiasEntries<P>& bias,
                     OnHistory on_history) const {
    const float inner_scale = Options::kSoftCap ? scale * p_.inverse_soft_cap : scale;
    const Distances<P> distances(p_, example_, place);

    P::for_each([&](int q, int k) {
      float score = P::at(scores, q, k);
      ScoreHistory history{score};
      if constexpr (Options::kSoftCap) {
        score = fast_tanh(score * inner_scale);
        history.cap_slope = 1 - score * score;
      }
      // Every rounding is spelled out: the two passes must find the same score, and a compiler may fuse either way.
      const float factor = Options::kSoftCap ? p_.soft_cap : scale;
      if constexpr (Options::kBias) {
        score = fmaf(score, factor, bias.at(q, k));
      } else if constexpr (kAdditive || (Options::kTracedScale && !Options::kSoftCap)) {
        score = __fmul_rn(score, factor);
      }
      if constexpr (Options::kAlibi) {
        const float slope = __ldg(p_.slopes + head_start(p_, example_, place.head(q)));
        history.distance = distances.at(q, k);
        score = fmaf(-slope, history.distance, score);
      }
      if constexpr (Options::kScoreMod) {
        const Changed changed = score_mod(p_, At<P>{example_, place, q, k}, score);
        history.function_input = score, history.function_slope = changed.slope;
        score = changed.score;
      }
      on_history(q, k, history);
      P::at(scores, q, k) = score;
    });
  }

  const Parameters& p_;
  const int example_;
  const BiasElement* bias_;
};
