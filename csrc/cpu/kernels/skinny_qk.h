// Q K^T for a handful of query rows, from a stream of keys.
#pragma once

#include "cpu/kernels/skinny_gemm.h"

namespace jax_attn::cpu {
namespace {

// Divides `rows` into equal groups of up to kLargest, and calls `body(size)` with a compile-time constant. The last
// group may reach up to kSpareRows too far.
template <int kLargest, int kSize = kLargest, typename Body>
ALWAYS_INLINE void dispatch_group_size(Index rows, Body body) {
  if constexpr (kSize > 1) {
    if (ceil_div(rows, ceil_div(rows, kLargest)) < kSize) return dispatch_group_size<kLargest, kSize - 1>(rows, body);
  }
  body(std::integral_constant<int, kSize>());
}

// Returns the dot products of kRows queries with kKeys keys, which are every `key_stride`-th of a step. That of query r
// and key k is in lane r * kKeys + k.
template <int kRows, int kKeys, typename Element>
ALWAYS_INLINE Vec dot_products(Panel queries, StepRows keys, Index key_stride, Index width) {
  const Element* key[kKeys];
  UNROLLED for (int k = 0; k < kKeys; ++k) key[k] = keys.row<Element>(k * key_stride);
  Vec sums[kLanes] = {};
  for_each_chunk<2>(width, [&](Index word, auto vectors) INLINE_LAMBDA {
    constexpr int kVectors = vectors;
    UNROLLED for (int k = 0; k < kKeys; ++k) {
      const auto parts = load_chunk<kVectors>(key[k], word, width);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r * kKeys + k] =
            multiply_add(load(queries[r] + word + v * kLanes), parts[v], sums[r * kKeys + k]);
      }
    }
  });
  return reduce_rows<Reduction::kSum>(sums);
}

// `skinny_qk` in groups of kRows queries. The keys of a step lie far apart in the tile, so the dot products are first
// collected as they come, and then transposed.
template <int kRows, typename Element>
__attribute__((noinline)) void skinny_qk_in_groups(Panel scores, Panel queries, Index rows, const RowStream& keys,
                                                   const RowStream& next, float scale) {
  // A step takes kPasses calls of `dot_products`. Each of a call's keys comes from another `run` of the tile's keys.
  constexpr int kStepKeys = skinny_keys(sizeof(Element));
  constexpr int kKeys = std::min<int>(std::bit_floor(unsigned(kLanes / kRows)), kStepKeys);
  constexpr int kPasses = kStepKeys / kKeys, kResults = kRows * kKeys;
  const Index width = keys.source.first_head.width;
  const Index groups = ceil_div(rows, kRows), steps = keys.steps, run = kPasses * steps;
  // [key head][group][key within its run][row][run]. Groups that reach too far take under twice the room.
  alignas(64) float collected[2 * kTile * kTile];
  float* const first_result = collected;
  keys.read(next, [=](Index step, Index head, StepRows step_keys, auto prefetch_more) INLINE_LAMBDA {
    for (Index group = 0; group < groups; ++group) {
      if (group > 0) prefetch_more(width * Index{sizeof(Element)} / groups);
      float* const to = first_result + (head * groups + group) * kRows * kTile + step * kResults;
      for (Index pass = 0; pass < kPasses; ++pass) {
        const Vec results = dot_products<kRows, kKeys, Element>(queries.from(head * rows + group * kRows),
                                                                step_keys.from(pass), kPasses, width);
        std::memcpy(to + pass * steps * kResults, &results, kResults * sizeof(float));
      }
    }
  });

  for (Index head = 0; head < keys.source.heads; ++head) {
    for (Index group = 0; group < groups; ++group) {
      const float* const from = collected + (head * groups + group) * kRows * kTile;
      for (Index first = 0; first < run; first += kLanes) {
        Vec block[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = load(from + (first + i) * kResults);
        transpose(block);
        UNROLLED for (int i = 0; i < kResults; ++i) {
          const Index row = group * kRows + i / kKeys, key = i % kKeys * run + first;
          if (row < rows) store_partial(scores[head * rows + row] + key, block[i] * scale, (run - first) * 4);
        }
      }
    }
  }
}

// scores[i][j] = scale * queries[i] . keys[j]. The queries must be padded with zeros to a whole vector.
void skinny_qk(Panel scores, Panel queries, Index rows, const RowStream& keys, const RowStream& next, float scale) {
  dispatch_operand_dtype(keys.source.first_head.dtype, [&]<typename Element>(Element) {
    dispatch_group_size<4>(rows, [&](auto size) {
      skinny_qk_in_groups<size, Element>(scores, queries, rows, keys, next, scale * kChunkFactor<Element>);
    });
  });
}

// Computes the scores of kRows queries with the kLanes keys of a step, and sums them as `gemm` does.
template <int kRows, typename Element>
ALWAYS_INLINE void ordered_qk_microkernel(Panel scores, Panel queries, StepRows keys, Index width, float scale,
                                          auto prefetch_more) {
  const Index words = words_for(width);
  for (Index begin = 0; begin < words; begin += kBlockDepth) {
    Vec sums[kRows] = {};
    const Index block_width = std::min(kBlockDepth * kElementsPerWord, width - begin * kElementsPerWord);
    for_each_vector<kLanes * kElementsPerWord>(1, block_width, [&](Index, Index d, Index remaining) INLINE_LAMBDA {
      prefetch_more(kLanes * kElementsPerWord * sizeof(Element));
      const Index word = begin + d / kElementsPerWord;
      Vec block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) block[i] =
          load_words(keys.row<Element>(i) + word * kElementsPerWord, 0, remaining);
      transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r] = multiply_add(splat(queries[r][word + i]), block[i], sums[r]);
      }
    });
    (begin == 0 ? assign(scale) : add(scale)).apply([&](auto combine) INLINE_LAMBDA {
      UNROLLED for (int r = 0; r < kRows; ++r) store(scores[r], combine(sums[r], scores[r], r));
    });
  }
}

// Calls `body(first_row, size)` for groups of kLargest, 4, 2 and 1 rows, where `size` is a compile-time constant.
template <int kLargest, typename Body>
ALWAYS_INLINE void for_each_row_group(Index rows, Body body) {
  Index row = 0;
  if constexpr (kLargest > 4) {
    for (; row + kLargest <= rows; row += kLargest) body(row, std::integral_constant<int, kLargest>());
  }
  for (; row + 4 <= rows; row += 4) body(row, std::integral_constant<int, 4>());
  if (rows & 2) body(row, std::integral_constant<int, 2>());
  if (rows & 1) body(rows - 1, std::integral_constant<int, 1>());
}

// Like `skinny_qk`, but with the bits that `gemm` gives. It transposes the keys in registers, once for each group of
// rows. The stream must be in consecutive order.
void ordered_qk(Panel scores, Panel queries, Index rows, const RowStream& keys, const RowStream& next, float scale) {
  const Index width = keys.source.first_head.width;
  dispatch_operand_dtype(keys.source.first_head.dtype, [&]<typename Element>(Element) {
    keys.read(next, [=](Index step, Index head, StepRows step_keys, auto prefetch_more) {
      for_each_row_group<kRegisters / 4>(rows, [=](Index row, auto size) {
        ordered_qk_microkernel<size, Element>(scores.from(head * rows + row, step * kLanes),
                                              queries.from(head * rows + row), step_keys, width, scale, prefetch_more);
      });
    });
  });
}

}  // namespace
}  // namespace jax_attn::cpu
