// The elementwise changes to scores and weights, shared by all the kernels: scale, soft cap, bias, ALiBi, `score_mod`,
// masking and dropout. Each is a separate loop over a subtile that is in the L1 cache, so an unused option costs one
// branch for each subtile.
#pragma once

#include "cpu/kernels/masks.h"
#include "cpu/kernels/vector_math.h"

namespace jax_attn::cpu {
namespace {

// Replaces each vector x of the subtile by `change(x, row, column)`.
template <typename Change>
ALWAYS_INLINE void transform(const Subtile& subtile, Panel tile, Change change) {
  const Index rows = subtile.queries.size(), columns = subtile.keys.size();
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; j += kLanes) store(tile[i] + j, change(load(tile[i] + j), i, j));
  }
}

void add_bias(const ScoreMatrixView& bias, const Subtile& subtile, Panel scores) {
  const RowView rows = bias.from(bias.matrix_of(subtile.example, subtile.head), subtile.queries.begin, subtile.keys);
  dispatch_dtype(rows.dtype, [&]<typename Element>(Element) {
    transform(subtile, scores, [rows](Vec score, Index i, Index j) {
      const Element* row = rows.row<Element>(i);
      return score + (rows.width > 1 ? load_as_float(row + j, rows.width - j) : splat(load_as_float(row, 1)[0]));
    });
  });
}

void apply_mask(const Subtile& subtile, Panel scores) {
  transform(subtile, scores, [visible = subtile.visible, first = subtile.first_column()](Vec score, Index i, Index j) {
    return select(visible[i] >> (first + j), score, splat(-kInfinity));
  });
}

// Turns Q K^T into the logits of the softmax.
class ScoreTransform {
 public:
  explicit ScoreTransform(const Call& call)
      : call_(call),
        bias_(call.score_matrix("bias", false)),
        scale_(call.constant("scale", 1)),
        cap_(call.constant("soft_cap", 0)),
        inverse_cap_(call.constant("inverse_soft_cap", 0)),
        scales_(call.array<float>("scales", "b")),
        slopes_(call.array<float>("slopes", "bn")),
        offsets_(call),
        query_positions_(call.array<std::int32_t>("query_positions", "bt")),
        key_positions_(call.array<std::int32_t>("key_positions", "bs")),
        function_(call, "score_mod", {.tiles = 1 << kScoreTile}) {}

  // `apply` does not apply the scale. Kernels fold it into their GEMM.
  float scale_of(Index example) const { return scales_ ? scales_[call_.example_index(example)] : scale_; }

  // Whether the changes before the `score_mod` have a derivative other than 1. Only the soft cap does.
  bool has_derivative() const { return cap_ != 0; }

  // Whether `apply` does nothing but apply the mask.
  bool only_masks() const { return cap_ == 0 && !bias_ && !slopes_ && !function_; }

  // Applies every change and the mask to `scores`, which hold scale * Q K^T. For the backward pass it also saves the
  // soft cap's `derivative` and the `score_mod`'s `inputs`, if those panels are given.
  void apply(const Subtile& subtile, Panel scores, Panel derivative = {}, Panel inputs = {}) const {
    if (cap_ != 0) apply_soft_cap(subtile, scores, derivative);
    add_bias_and_alibi(subtile, scores);
    if (inputs.data) std::copy(scores[0], scores[subtile.queries.size()], inputs.data);
    if (function_) interpret(function_, subtile, {{scores.data}});
    if (subtile.visible) apply_mask(subtile, scores);
  }

  void add_bias_and_alibi(const Subtile& subtile, Panel scores) const {
    if (bias_) add_bias(bias_, subtile, scores);
    if (slopes_) add_alibi(slopes_, subtile, scores);
  }

  // `slopes` are the call's ALiBi slopes, or their tangents.
  void add_alibi(const float* slopes, const Subtile& subtile, Panel scores) const {
    const float slope = slopes[call_.head_index(subtile.example, subtile.head)];
    with_distances(subtile, [&](auto distance) {
      transform(subtile, scores, [=](Vec score, Index i, Index j) { return score - slope * distance(i, j); });
    });
  }

  // Accumulates the ALiBi slopes' gradient from `d_scores`, the gradient of the scores just after `add_bias_and_alibi`.
  // `by_key` is [B,N,S]: each key's term of its head's gradient.
  void add_to_slope_gradient(float* by_key, const Subtile& subtile, Panel d_scores) const {
    float* sums = by_key + call_.key_index(subtile.example, subtile.head) + subtile.keys.begin;
    const Index rows = subtile.queries.size(), keys = subtile.keys.size();
    with_distances(subtile, [=](auto distance) {
      for (Index j = 0; j < keys; j += kLanes) {
        Vec sum{};
        for (Index i = 0; i < rows; ++i) sum += load(d_scores[i] + j) * distance(i, j);
        store_from_float(sums + j, load_as_float(sums + j, keys - j) - sum, keys - j);
      }
    });
  }

 private:
  void apply_soft_cap(const Subtile& subtile, Panel scores, Panel derivative) const {
    transform(subtile, scores, [=, cap = cap_, inverse = inverse_cap_](Vec score, Index i, Index j) {
      const Vec tanh_score = tanh(score * inverse);
      if (derivative.data) store(derivative[i] + j, 1.0f - tanh_score * tanh_score);
      return cap * tanh_score;
    });
  }

  // Calls `body(distance)`, where `distance(row, column)` returns a vector of ALiBi's |query position - key position|.
  template <typename Body>
  ALWAYS_INLINE void with_distances(const Subtile& subtile, Body body) const {
    if (query_positions_) {
      const std::int32_t* query_positions = query_positions_ + subtile.example * call_.queries + subtile.queries.begin;
      const std::int32_t* key_positions = key_positions_ + subtile.example * call_.keys + subtile.keys.begin;
      body([=, keys = subtile.keys.size()](Index i, Index j) {
        const Ints query = Ints{} + query_positions[i], key = load_partial<Ints>(key_positions + j, (keys - j) * 4);
        return __builtin_convertvector(query > key ? Words(query) - Words(key) : Words(key) - Words(query), Vec);
      });
    } else {
      const Index offset = offsets_[subtile.example];
      const Vec first_distances = static_cast<float>(subtile.queries.begin + offset - subtile.keys.begin) -
                                  __builtin_convertvector(lane_indices(), Vec);
      body([=](Index i, Index j) { return abs(first_distances + float(i - j)); });
    }
  }

  const Call& call_;
  const ScoreMatrixView bias_;
  const float scale_, cap_, inverse_cap_;
  const float *const scales_, *const slopes_;
  const QueryOffsets offsets_;
  const std::int32_t *const query_positions_, *const key_positions_;
  const Program function_;
};

// Dropout of the weights. The hash must match `Dropout.keep` in jax_attn/_problem/dropout.py.
class Dropout {
 public:
  explicit Dropout(const Call& call)
      : call_(call),
        query_noise_(call.array<std::uint32_t>("query_noise", "bnt")),
        key_noise_(call.array<std::uint32_t>("key_noise", "bns")),
        drop_below_(call.constant("drop_below", 0)),
        survivor_scale_(call.constant("survivor_scale", 1)) {
    if (query_noise_) call.require_present("key_noise");
  }

  // Zeroes the dropped weights and scales the others by 1 / (1 - rate). It applies to the weights' gradients too.
  void apply(const Subtile& subtile, Panel weights) const { scale_or_drop(subtile, weights, survivor_scale_); }

  // Zeroes the dropped weights, but leaves `survivor_scale` to the caller. So the kept weights round to the same
  // bfloat16 values as when their row sums were taken.
  void drop(const Subtile& subtile, Panel weights) const { scale_or_drop(subtile, weights, 1); }

  explicit operator bool() const { return query_noise_; }
  float survivor_scale() const { return survivor_scale_; }

 private:
  void scale_or_drop(const Subtile& subtile, Panel weights, float factor) const {
    if (!query_noise_) return;
    const Index keys = subtile.keys.size();
    const std::uint32_t* query_words =
        query_noise_ + call_.query_index(subtile.example, subtile.head) + subtile.queries.begin;
    const std::uint32_t* key_words = key_noise_ + call_.key_index(subtile.example, subtile.head) + subtile.keys.begin;
    transform(subtile, weights, [=, threshold = drop_below_](Vec weight, Index i, Index j) {
      Words bits = (query_words[i] ^ load_partial<Words>(key_words + j, (keys - j) * 4)) * 0x9E3779B1;
      bits = (bits ^ bits >> 15) * 0x85EBCA77;
      return bits >= threshold ? weight * factor : Vec{};
    });
  }

  const Call& call_;
  const std::uint32_t *const query_noise_, *const key_noise_;
  const std::uint32_t drop_below_;
  const float survivor_scale_;
};

// Everything that the call's options do to a tile of scores.
struct ScoreOptions {
  const Masks masks;
  const ScoreTransform score_transform;
  const Dropout dropout;

  ScoreOptions(const Call& call, const Workers& workers) : masks(call, workers), score_transform(call), dropout(call) {}
};

}  // namespace
}  // namespace jax_attn::cpu
