// Every change to a patch of scores or weights, written once for all three kernels. Each option is a pass of its own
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

void apply_soft_cap(float cap, const Patch& patch, Panel scores, Panel derivative) {
  transform(patch, scores, [=](Vec score, Index i, Index j) {
    const Vec squashed = tanh(score * (1 / cap));
    if (derivative.data) store(derivative[i] + j, 1.0f - squashed * squashed);
    return cap * squashed;
  });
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

void add_alibi(float slope, Index offset, const Patch& patch, Panel scores) {
  const Vec corner = static_cast<float>(patch.queries.begin + offset - patch.keys.begin) -
                     __builtin_convertvector(lane_numbers(), Vec);
  transform(patch, scores, [&](Vec score, Index i, Index j) { return score - slope * abs(corner + float(i - j)); });
}

void hide_invisible(const Patch& patch, Panel scores) {
  transform(patch, scores, [visible = patch.visible, first = patch.first_column()](Vec score, Index i, Index j) {
    return select(visible[i] >> (first + j), score, splat(-kInfinity));
  });
}

// From scale * q.k to what the softmax is taken over. The soft cap's derivative is kept if there is a panel for it.
void finish_scores(const Call& call, const Band& band, const Patch& patch, Panel scores, Panel cap_derivative = {}) {
  if (call.soft_cap != 0) apply_soft_cap(call.soft_cap, patch, scores, cap_derivative);
  if (call.bias) add_bias(call.bias, patch, scores);
  if (call.slopes) add_alibi(call.slopes[call.head_index(patch.example, patch.head)], band.offset, patch, scores);
  if (patch.visible) hide_invisible(patch, scores);
}

// Dropout, of the weights or of their gradients. The hash is `keep` of jax_attn/_problem/dropout.py.
void drop(const Call& call, const Patch& patch, Panel weights) {
  if (!call.query_noise) return;
  const Index head = call.head_index(patch.example, patch.head), keys = patch.keys.size();
  const std::uint32_t* query_words = call.query_noise + head * call.queries + patch.queries.begin;
  const std::uint32_t* key_words = call.key_noise + head * call.keys + patch.keys.begin;
  transform(patch, weights, [=, below = call.drop_below, factor = call.keep_factor](Vec weight, Index i, Index j) {
    Words bits = (query_words[i] ^ load_up_to<Words>(key_words + j, (keys - j) * 4)) * 0x9E3779B1;
    bits = (bits ^ bits >> 15) * 0x85EBCA77;
    return bits >= below ? weight * factor : Vec{};
  });
}

}  // namespace
}  // namespace jax_attn::cpu
