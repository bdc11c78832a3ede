// Every change to a patch of scores or weights, written once for all the kernels. Each option is a pass of its own
// over the patch, which is in the L1 cache, so an unused one costs one branch a patch.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/masks.h"

namespace jax_attn::cpu {
namespace {

// Replaces each vector x of the patch by `change(x, row, column)`.
template <typename Change>
ALWAYS_INLINE void transform(const Patch& patch, Panel tile, Change change) {
  const Index rows = patch.queries.size(), columns = patch.keys.size();
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; j += kLanes) store(tile[i] + j, change(load(tile[i] + j), i, j));
  }
}

void apply_scale(float scale, const Patch& patch, Panel scores) {
  transform(patch, scores, [=](Vec product, Index, Index) { return product * scale; });
}

void add_bias(const PerScore& bias, const Patch& patch, Panel scores) {
  const Rows rows = bias.from(bias.matrix_of(patch.example, patch.head), patch.queries.begin, patch.keys);
  with_element(rows.dtype, [&]<typename Element>(Element) {
    transform(patch, scores, [rows](Vec score, Index i, Index j) {
      const Element* row = rows.row<Element>(i);
      return score + (rows.width > 1 ? read(row + j, rows.width - j) : splat(read(row, 1)[0]));
    });
  });
}

void hide_invisible(const Patch& patch, Panel scores) {
  transform(patch, scores, [visible = patch.visible, first = patch.first_column()](Vec score, Index i, Index j) {
    return select(visible[i] >> (first + j), score, splat(-kInfinity));
  });
}

// From q.k to what the softmax is taken over.
class ScoreChanges {
 public:
  explicit ScoreChanges(const Call& call)
      : call_(call),
        bias_(call.per_score("bias", false)),
        scale_(call.number("scale", 1)),
        cap_(call.number("soft_cap", 0)),
        inverse_cap_(call.number("inverse_soft_cap", 0)),
        scales_(call.array<float>("scales", "b")),
        slopes_(call.array<float>("slopes", "bn")),
        offsets_(call.array<std::int32_t>("offsets", "b")),
        query_positions_(call.array<std::int32_t>("query_positions", "bt")),
        key_positions_(call.array<std::int32_t>("key_positions", "bs")),
        function_(call, "score_mod", {.tiles = 1 << kScoreTile}) {}

  // Kernels apply it themselves, as part of a product.
  float scale_of(Index example) const { return scales_ ? scales_[example] : scale_; }

  // Whether the changes before the user's function have a derivative other than 1.
  bool has_derivative() const { return cap_ != 0; }

  // From scale * q.k on. That derivative, and the function's inputs, are kept if there are panels for them.
  void finish(const Patch& patch, Panel scores, Panel derivative = {}, Panel inputs = {}) const {
    if (cap_ != 0) apply_soft_cap(patch, scores, derivative);
    add_terms(patch, scores);
    if (inputs.data) std::copy(scores[0], scores[patch.queries.size()], inputs.data);
    if (function_) interpret(function_, patch, {{scores.data}});
    if (patch.visible) hide_invisible(patch, scores);
  }

  void add_terms(const Patch& patch, Panel scores) const {
    if (bias_) add_bias(bias_, patch, scores);
    if (slopes_) add_alibi(slopes_, patch, scores);
  }

  // With the call's slopes, or with their tangents.
  void add_alibi(const float* slopes, const Patch& patch, Panel scores) const {
    const float slope = slopes[call_.head_index(patch.example, patch.head)];
    with_distances(patch, [&](auto distance) {
      transform(patch, scores, [=](Vec score, Index i, Index j) { return score - slope * distance(i, j); });
    });
  }

  // From the gradients of what `add_terms` made. `by_key` is [B,N,S]: each key's part of its head's gradient.
  void add_to_slope_gradient(float* by_key, const Patch& patch, Panel d_scores) const {
    float* sums = by_key + call_.head_index(patch.example, patch.head) * call_.keys + patch.keys.begin;
    const Index rows = patch.queries.size(), keys = patch.keys.size();
    with_distances(patch, [=](auto distance) {
      for (Index j = 0; j < keys; j += kLanes) {
        Vec sum{};
        for (Index i = 0; i < rows; ++i) sum += load(d_scores[i] + j) * distance(i, j);
        write(sums + j, read(sums + j, keys - j) - sum, keys - j);
      }
    });
  }

 private:
  void apply_soft_cap(const Patch& patch, Panel scores, Panel derivative) const {
    transform(patch, scores, [=, cap = cap_, inverse = inverse_cap_](Vec score, Index i, Index j) {
      const Vec squashed = tanh(score * inverse);
      if (derivative.data) store(derivative[i] + j, 1.0f - squashed * squashed);
      return cap * squashed;
    });
  }

  // Calls `body(distance)`, where `distance(row, column)` is ALiBi's |p - j| for a vector of the patch.
  template <typename Body>
  ALWAYS_INLINE void with_distances(const Patch& patch, Body body) const {
    if (query_positions_) {
      const std::int32_t* of_query = query_positions_ + patch.example * call_.queries + patch.queries.begin;
      const std::int32_t* of_key = key_positions_ + patch.example * call_.keys + patch.keys.begin;
      body([=, keys = patch.keys.size()](Index i, Index j) {
        const Ints query = Ints{} + of_query[i], key = load_up_to<Ints>(of_key + j, (keys - j) * 4);
        return __builtin_convertvector(query > key ? Words(query) - Words(key) : Words(key) - Words(query), Vec);
      });
    } else {
      const Index offset = offsets_ ? offsets_[patch.example] : 0;
      const Vec corner = static_cast<float>(patch.queries.begin + offset - patch.keys.begin) -
                         __builtin_convertvector(lane_numbers(), Vec);
      body([=](Index i, Index j) { return abs(corner + float(i - j)); });
    }
  }

  const Call& call_;
  const PerScore bias_;
  const float scale_, cap_, inverse_cap_;
  const float *const scales_, *const slopes_;
  const std::int32_t *const offsets_, *const query_positions_, *const key_positions_;
  const Program function_;
};

// The hash is `Dropout.keep` of jax_attn/_problem/dropout.py.
class Dropout {
 public:
  explicit Dropout(const Call& call)
      : call_(call),
        query_noise_(call.array<std::uint32_t>("query_noise", "bnt")),
        key_noise_(call.array<std::uint32_t>("key_noise", "bns")),
        drop_below_(call.number("drop_below", 0)),
        survivor_scale_(call.number("survivor_scale", 1)) {
    if (query_noise_) call.require_present("key_noise");
  }

  // To the weights, or to their gradients.
  void apply(const Patch& patch, Panel weights) const { scale_or_drop(patch, weights, survivor_scale_); }

  // Leaves `survivor_scale` to the caller, so that the survivors are rounded as they were when they were summed.
  void drop(const Patch& patch, Panel weights) const { scale_or_drop(patch, weights, 1); }

  explicit operator bool() const { return query_noise_; }
  float survivor_scale() const { return survivor_scale_; }

 private:
  void scale_or_drop(const Patch& patch, Panel weights, float factor) const {
    if (!query_noise_) return;
    const Index head = call_.head_index(patch.example, patch.head), keys = patch.keys.size();
    const std::uint32_t* query_words = query_noise_ + head * call_.queries + patch.queries.begin;
    const std::uint32_t* key_words = key_noise_ + head * call_.keys + patch.keys.begin;
    transform(patch, weights, [=, below = drop_below_](Vec weight, Index i, Index j) {
      Words bits = (query_words[i] ^ load_up_to<Words>(key_words + j, (keys - j) * 4)) * 0x9E3779B1;
      bits = (bits ^ bits >> 15) * 0x85EBCA77;
      return bits >= below ? weight * factor : Vec{};
    });
  }

  const Call& call_;
  const std::uint32_t *const query_noise_, *const key_noise_;
  const std::uint32_t drop_below_;
  const float survivor_scale_;
};

// What all the kernels do to a tile of scores.
struct Options {
  const Masks masks;
  const ScoreChanges changes;
  const Dropout dropout;

  Options(const Call& call, const Workers& workers) : masks(call, workers), changes(call), dropout(call) {}
};

}  // namespace
}  // namespace jax_attn::cpu
