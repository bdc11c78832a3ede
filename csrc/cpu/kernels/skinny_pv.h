// P V for a handful of query rows, from a stream of values.
#pragma once

#include "cpu/kernels/skinny_gemm.h"

namespace jax_attn::cpu {
namespace {

// A tile of weights as GEMM words. Word i of a step is at `data[row * kTile + step * step_stride + i * word_stride]`.
struct StreamWeights {
  const float* data;
  Index step_stride, word_stride;

  StreamWeights from(Index row, Index step) const {
    return {data + row * kTile + step * step_stride, step_stride, word_stride};
  }
};

// Adds one step's values, from word `word` of their rows, to all rows of `sums`. It converts each value only once.
template <int kStepKeys, int kVectors, typename Element>
ALWAYS_INLINE void skinny_pv_microkernel(Panel sums, StreamWeights weights, Index rows, StepRows values, Index word,
                                         Index width) {
  constexpr int kWords = kStepKeys / kElementsPerWord, kColumns = kVectors * kElementsPerWord;
  Vec columns[kWords][kColumns];
  UNROLLED for (int i = 0; i < kWords; ++i) {
    const auto first = load_chunk<kVectors>(values.row<Element>(i * kElementsPerWord), word, width);
#ifdef JAX_ATTN_BF16_DOT
    const auto second = load_chunk<kVectors>(values.row<Element>(2 * i + 1), word, width);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const auto [low, high] = zip_quads(first[v], second[v]);
      columns[i][2 * v] = low, columns[i][2 * v + 1] = high;
    }
#else
    UNROLLED for (int v = 0; v < kVectors; ++v) columns[i][v] = first[v];
#endif
  }
  float* to = sums.data + word * kElementsPerWord;
  for (Index row = 0; row < rows; ++row, to += sums.stride, weights.data += kTile) {
    Vec row_sums[kColumns];
    UNROLLED for (int v = 0; v < kColumns; ++v) row_sums[v] = load(to + v * kLanes);
    UNROLLED for (int i = 0; i < kWords; ++i) {
      const Vec weight = splat(weights.data[i * weights.word_stride]);
      UNROLLED for (int v = 0; v < kColumns; ++v) row_sums[v] = multiply_add(weight, columns[i][v], row_sums[v]);
    }
    UNROLLED for (int v = 0; v < kColumns; ++v) store(to + v * kLanes, row_sums[v]);
  }
}

// Returns a tile of weights as GEMM words, each for the keys that it multiplies in the `values`. It may use `buffer`.
template <int kStepKeys>
StreamWeights pack_for_stream(Panel weights, Index rows, const RowStream& values, [[maybe_unused]] Panel buffer) {
#ifdef JAX_ATTN_BF16_DOT
  if (values.step_stride > 1)
    return {pack_along_keys(weights, rows, values.source.count, buffer).data, values.step_stride / 2, 1};
  constexpr Index kMostSteps = kTile / kStepKeys;
  const Index steps = values.steps;
  for (Index row = 0; row < rows; ++row) {
    UNROLLED for (int i = 0; i < kStepKeys / 2; ++i) {
      const float* first = weights[row] + 2 * i * steps;
      for (Index step = 0; step < kMostSteps; step += kLanes)
        store(buffer[row] + i * kMostSteps + step, interleave(load(first + step), load(first + steps + step)));
    }
  }
  return {buffer.data, 1, kMostSteps};
#else
  (void)rows;
  return {weights.data, values.step_stride, values.key_stride};
#endif
}

// The scratch memory of `skinny_pv`.
struct SkinnyBuffers {
  Panel sums;  // One tile's P V, which is all zeros between calls.
  Panel words;

  static SkinnyBuffers allocate(Scratch& scratch, Index rows, Index value_dim) {
    const Panel sums = Panel::allocate(scratch, rows, round_up(value_dim, kLanes * kElementsPerWord));
    clear(sums, rows);
    return {sums, Panel::allocate_tile(scratch)};
  }

  // result[i] = row_scale[i] * result[i] + sums[i]
  void move_sums_to(Panel result, const float* row_scale, Index rows, Index width) const {
    for (Index i = 0; i < rows; ++i) {
      const Vec factor = splat(row_scale[i]);
      float *const to = result[i], *const from = sums[i];
      for (Index d = 0; d < width; d += kLanes * kElementsPerWord) {
#ifdef JAX_ATTN_BF16_DOT
        const auto [addend, next_addend] = restore_order(load(from + d), load(from + d + kLanes));
        if (d + kLanes < width) store(to + d + kLanes, fused_multiply_add(load(to + d + kLanes), factor, next_addend));
        store(from + d + kLanes, Vec{});
#else
        const Vec addend = load(from + d);
#endif
        store(to + d, fused_multiply_add(load(to + d), factor, addend));
        store(from + d, Vec{});
      }
    }
  }
};

template <int kStepKeys, typename Element>
void add_stream_to_sums(Panel weights, Index rows, const RowStream& values, const RowStream& next,
                        const SkinnyBuffers& buffers) {
  const Index width = values.source.first_head.width, all_rows = rows * values.source.heads;
  if constexpr (kChunkFactor<Element> != 1) {
    for (float *each = weights.data, *end = weights[all_rows]; each < end; each += kLanes)
      store(each, load(each) * kChunkFactor<Element>);
  }
  const StreamWeights packed = pack_for_stream<kStepKeys>(weights, all_rows, values, buffers.words);
  values.read(next,
              [=, sums = buffers.sums](Index step, Index head, StepRows step_values, auto prefetch_more) INLINE_LAMBDA {
                for_each_chunk<kRegisters / 2 / kStepKeys>(width, [=](Index word, auto vectors) INLINE_LAMBDA {
                  prefetch_more(vectors * kLanes * kElementsPerWord * sizeof(Element));
                  skinny_pv_microkernel<kStepKeys, vectors, Element>(
                      sums.from(head * rows), packed.from(head * rows, step), rows, step_values, word, width);
                });
              });
}

// result[i] = row_scale[i] * result[i] + the sum over j of weights[i][j] * values[j]. A stream in consecutive order
// gives the bits that `gemm` does. The stream must be padded with zeros. The tile `weights` may be overwritten.
void skinny_pv(Panel result, const float* row_scale, Panel weights, Index rows, const RowStream& values,
               const RowStream& next, const SkinnyBuffers& buffers) {
  dispatch_operand_dtype(values.source.first_head.dtype, [&]<typename Element>(Element) {
    auto* const add = values.keys_per_step == kLongStep ? add_stream_to_sums<kLongStep, Element>
                                                        : add_stream_to_sums<skinny_keys(sizeof(Element)), Element>;
    add(weights, rows, values, next, buffers);
  });
  buffers.move_sums_to(result, row_scale, rows * values.source.heads, values.source.first_head.width);
}

}  // namespace
}  // namespace jax_attn::cpu
