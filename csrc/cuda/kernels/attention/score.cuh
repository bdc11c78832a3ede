// Turns Q K^T into scores: scale, soft cap, bias, ALiBi and score_mod. score_tangent.cuh has their tangents.
#pragma once

#include "attention/tile_iterator.cuh"

// A thread's state for the current tile: its coordinates, and the bias and mask loads that are in flight.
template <class Coords>
struct ScoreTile {
  const TileInfo info;
  const Coords coords;
  BiasFragment<Coords> bias;
  MaskBits<Coords> dense_mask;

  DEVICE ScoreTile(TileInfo info, const Coords& coords) : info(info), coords(coords) {}
};

// ALiBi's distance, |query position - key position|, for each of a thread's scores.
template <class Coords>
class AlibiDistances {
 public:
  DEVICE AlibiDistances(const Parameters& p, int example, const Coords& coords)
      : coords_(coords),
        origin_distance_(int64(Options::kOffsets && Options::kAlibi ? p.offsets[example] : 0) + coords.query_origin() -
                         coords.key_origin()),
        positions_(p, p.query_positions, p.key_positions, example, coords) {}

  DEVICE float at(int q, int k) const {
    if constexpr (Options::kPositions) return float(distance_between(positions_.per_query[q], positions_.per_key[k]));
    return fabsf(origin_distance_ + float(coords_.relative_query(q) - Coords::relative_key(k)));
  }

 private:
  const Coords& coords_;
  const float origin_distance_;
  const TokenValues<Options::kPositions && Options::kAlibi, Coords> positions_;
};

// The intermediate values of one score's computation that the backward and tangent kernels need.
struct ScoreIntermediates {
  float product, cap_derivative = 1, distance = 0, mod_input = 0, mod_derivative = 1;
};

// The transform from q.k to the score, for one example.
//
// If nothing is added to the scores, `apply` leaves out the last multiplication, and the softmax folds that
// `deferred_scale` and log2(e) into the one FMA before each exp2. With a bias, ALiBi or a score_mod (kAdditive),
// nothing is deferred or folded, because a score may then be finfo.min, whose product with log2(e) overflows.
class ScoreTransform {
  static constexpr bool kAdditive = Options::kAdditive;

 public:
  const float scale;

  DEVICE ScoreTransform(const Parameters& p, int example)
      : scale(Options::kTracedScale ? p.scales[example] : p.scale),
        p_(p),
        example_(example),
        bias_(Options::kBias ? p.bias.data + p.bias_examples[example] * p.bias.batch : nullptr) {}

  // Starts a tile's bias and mask loads. Kernels call it before they wait for Q K^T, so that the two overlap.
  template <class Coords>
  DEVICE ScoreTile<Coords> start_tile(TileInfo tile_info, const Coords& coords, const Mask& mask) const {
    ScoreTile<Coords> tile(tile_info, coords);
    dispatch_on_edge(tile_info, [&](auto is_edge) {
      if constexpr (Options::kBias) {
        tile.bias.template start_load<is_edge.value>(p_, bias_, coords, mask.query_length, mask.key_length);
      }
      if constexpr (is_edge.value) mask.start_loads(tile.dense_mask, coords);
    });
    return tile;
  }

  // The factor that `apply` leaves out. It is positive, so a row's maximum can be taken before multiplying by it.
  DEVICE float deferred_scale() const {
    if constexpr (kAdditive) return 1;
    return Options::kSoftCap ? p_.soft_cap : Options::kTracedScale ? 1 : scale;
  }

  // Multiplies a result of `apply` by the deferred scale. The product is never fused with what follows, so that
  // subtracting the row's maximum from its largest score gives exactly 0.
  DEVICE float to_logit(float score) const { return kAdditive ? score : __fmul_rn(score, deferred_scale()); }

  // Turns q.k into masked scores, in place. It calls `callback(q, k, intermediates)` once for each score.
  template <class Coords, class Callback>
  DEVICE void apply(typename Coords::Scores& scores, const ScoreTile<Coords>& tile, const Mask& mask,
                    Callback callback) const {
    apply_unmasked(scores, tile.coords, tile.bias.finish_load(), callback);
    if constexpr (Options::kChosenKeys) {
      if (tile.info.is_edge) mask_columns(scores, tile.coords, tile.info.visible_columns);
    } else {
      if (tile.info.is_edge) mask.apply(scores, tile.coords, tile.dense_mask);
    }
  }

  template <class Coords>
  DEVICE void apply(typename Coords::Scores& scores, const ScoreTile<Coords>& tile, const Mask& mask) const {
    apply(scores, tile, mask, [](int, int, ScoreIntermediates) {});
  }

 private:
  template <class Coords, class Callback>
  DEVICE void apply_unmasked(typename Coords::Scores& scores, const Coords& coords, const BiasFragment<Coords>& bias,
                             Callback callback) const {
    const float inner_scale = Options::kSoftCap ? scale * p_.inverse_soft_cap : scale;
    const AlibiDistances<Coords> distances(p_, example_, coords);

    Coords::for_each([&](int q, int k) {
      float score = Coords::at(scores, q, k);
      ScoreIntermediates intermediates{score};
      if constexpr (Options::kSoftCap) {
        score = fast_tanh(score * inner_scale);
        intermediates.cap_derivative = 1 - score * score;
      }
      // Every FMA and multiplication is explicit, so that the compiler cannot fuse them differently in the forward and
      // backward kernels, which must compute identical scores.
      const float factor = Options::kSoftCap ? p_.soft_cap : scale;
      if constexpr (Options::kBias) {
        score = fmaf(score, factor, bias.at(q, k));
      } else if constexpr (kAdditive || (Options::kTracedScale && !Options::kSoftCap)) {
        score = __fmul_rn(score, factor);
      }
      if constexpr (Options::kAlibi) {
        const float slope = __ldg(p_.slopes + head_offset(p_, example_, coords.head(q)));
        intermediates.distance = distances.at(q, k);
        score = fmaf(-slope, intermediates.distance, score);
      }
      if constexpr (Options::kScoreMod) {
        const ScoreWithDerivative result = score_mod(p_, ModContext<Coords>{example_, coords, q, k}, score);
        intermediates.mod_input = score, intermediates.mod_derivative = result.derivative;
        score = result.score;
      }
      callback(q, k, intermediates);
      Coords::at(scores, q, k) = score;
    });
  }

  const Parameters& p_;
  const int example_;
  const BiasElement* bias_;
};
