// Matrix products of panels, blocked for the registers. Nearly all of the time is spent here.
#pragma once

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// The left operand is read one word at a time, so it may lie either way round.
struct Left {
  const float* data;
  Index row_stride, depth_stride;
};

Left as_is(Panel panel) { return {panel.data, panel.stride, 1}; }
Left transposed(Panel panel) { return {panel.data, 1, panel.stride}; }

// What becomes of the product p and the result's old value r.
struct Update {
  enum Kind { kAssign, kAdd, kRescale } kind;
  float factor;
  const float* row_factors;
};

Update assign(float factor = 1) { return {Update::kAssign, factor, nullptr}; }           // factor p
Update add(float factor = 1) { return {Update::kAdd, factor, nullptr}; }                 // r + factor p
Update rescale_and_add(const float* factors) { return {Update::kRescale, 1, factors}; }  // factors[row] r + p

struct Shape {
  Index rows, columns, depth;  // In elements. The columns are rounded up to whole vectors.
};

// A block's sums, one row of the right operand and one word of the left fill the registers.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters == 32 ? 4 : 2;

// Deeper sums are cut up, which keeps the right operand in the L1 cache and rounding errors from piling up.
constexpr Index kBlockDepth = kLanes == 16 ? 64 : 128;

// Multiplies the blocks of kRows x kVectors that cover `rows`. Each sum runs in order of depth and starts from zero, so
// it does not depend on the blocking, and long sums over many products stay accurate.
template <int kRows, int kVectors>
void multiply_blocks(const Panel& result, const Left& left, const Panel& right, Range rows, Index words,
                     const Update& update, Lookahead& lookahead) {
  const Index row_stride = left.row_stride, depth_stride = left.depth_stride, right_stride = right.stride;
  for (Index row = rows.begin; row < rows.end; row += kRows) {
    lookahead.fetch(kRows * kVectors);
    Vec sums[kRows][kVectors] = {};
    const float *a = left.data + row * row_stride, *b = right.data;
#pragma GCC unroll 2
    for (Index word = 0; word < words; ++word, a += depth_stride, b += right_stride) {
      Vec columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec element = splat(a[r * row_stride]);
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(element, columns[v], sums[r][v]);
      }
    }

    float* to = result[row];
    const auto for_each_sum = [&, stride = result.stride](auto combine) {
      UNROLLED for (int r = 0; r < kRows; ++r, to += stride) {
        UNROLLED for (int v = 0; v < kVectors; ++v)
            store(to + v * kLanes, combine(sums[r][v], to + v * kLanes, row + r));
      }
    };
    const auto [kind, factor, row_factors] = update;
    if (kind == Update::kAssign) {
      for_each_sum([factor](Vec sum, const float*, Index) { return sum * factor; });
    } else if (kind == Update::kAdd) {
      for_each_sum([factor](Vec sum, const float* old, Index) { return sum * factor + load(old); });
    } else {
      for_each_sum([row_factors](Vec sum, const float* old, Index i) { return load(old) * row_factors[i] + sum; });
    }
  }
}

// Covers the rows with the tallest blocks, then with shorter ones.
template <int kVectors>
void multiply_columns(const Panel& result, const Left& left, const Panel& right, Index rows, Index words,
                      const Update& update, Lookahead& lookahead) {
  // Two blocks of four are faster than six and two.
  const Index sixes = rows / kBlockRows - (rows > kBlockRows && rows % kBlockRows == 2);
  const Index fours_from = sixes * kBlockRows, twos_from = rows - (rows - fours_from) % 4, last = rows - rows % 2;
  if (fours_from > 0)
    multiply_blocks<kBlockRows, kVectors>(result, left, right, {0, fours_from}, words, update, lookahead);
  if (twos_from > fours_from)
    multiply_blocks<4, kVectors>(result, left, right, {fours_from, twos_from}, words, update, lookahead);
  if (last > twos_from) multiply_blocks<2, kVectors>(result, left, right, {twos_from, last}, words, update, lookahead);
  if (rows > last) multiply_blocks<1, kVectors>(result, left, right, {last, rows}, words, update, lookahead);
}

void multiply(Panel result, Left left, Panel right, Shape shape, Update update, Lookahead& lookahead) {
  const Index vectors = ceil_div(shape.columns, kLanes), words = words_for(shape.depth);
  for (Index done = 0, width; done < vectors; done += width) {
    // Three vectors and two are faster than four and one.
    const Index rest = vectors - done;
    width = rest <= kBlockVectors ? rest : rest < 2 * kBlockVectors ? (rest + 1) / 2 : kBlockVectors;
    auto* columns = width == 1 ? multiply_columns<1> : multiply_columns<2>;
    if constexpr (kBlockVectors == 4) {
      if (width > 2) columns = width == 3 ? multiply_columns<kBlockVectors - 1> : multiply_columns<kBlockVectors>;
    }
    for (Index word = 0; word < words; word += kBlockDepth) {
      columns(result.from(0, done * kLanes), {left.data + word * left.depth_stride, left.row_stride, left.depth_stride},
              right.from(word, done * kLanes), shape.rows, std::min(kBlockDepth, words - word),
              word == 0 ? update : add(update.factor), lookahead);
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
