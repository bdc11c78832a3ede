// Skinny GEMMs, for a handful of query rows. Packing the keys and values would cost more than multiplying by them, so
// they are read in place from a `RowStream`. Each key head of the stream has its own `rows` consecutive query rows.
//
// int8 keys are converted to floats too, which is exact. Integer products would need rounded queries, which would put
// the log-sum-exp outside its error bound.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/row_stream.h"

namespace jax_attn::cpu {
namespace {

// `skinny_qk` may read this many rows after the last query. They reach no result.
constexpr Index kSpareQueryRows = 3;

// The keys in each step of the streams for `skinny_qk` and `skinny_pv`. That for `ordered_qk` has kLanes. Memory serves
// four runs best. Long steps take fewer instructions for each key, which matters more for 8-bit numbers.
constexpr int kShortStep = 4, kLongStep = kLanes == 16 ? 8 : kShortStep;
constexpr int skinny_keys(Index element_bytes) { return element_bytes == 1 ? kLongStep : kShortStep; }

// Whether so few rows read each key head that a call waits for memory. The limit grows with the head dim, since each
// dot product of `skinny_qk` ends in a sum across the lanes that costs as much as a few vectors of multiply-adds.
bool has_few_rows(const Call& call, Index queries) {
  return queries * call.group_size() <= std::clamp<Index>(call.query.width / 8, 4, Call::kShortQuery);
}

// Whether Q K^T uses `skinny_qk`, which sums in a different order than `gemm`. The backward pass must reproduce the
// forward pass's scores exactly, so both passes ask here.
bool uses_skinny_qk(const Call& call, Index queries) {
  return !call.is_tiny() && !call.is_batch_invariant && has_few_rows(call, queries);
}

// Divides `rows` into equal groups of up to kLargest, and calls `body(size)` with a compile-time constant. The last
// group may reach up to kSpareQueryRows too far.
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
    UNROLLED for (int r = 0; r < kRows; ++r) store(scores[r], sums[r] * scale + (begin > 0 ? load(scores[r]) : Vec{}));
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
      const float factor = row_scale[i];
      float *const to = result[i], *const from = sums[i];
      for (Index d = 0; d < width; d += kLanes * kElementsPerWord) {
#ifdef JAX_ATTN_BF16_DOT
        const auto [addend, next_addend] = restore_order(load(from + d), load(from + d + kLanes));
        if (d + kLanes < width) store(to + d + kLanes, load(to + d + kLanes) * factor + next_addend);
        store(from + d + kLanes, Vec{});
#else
        const Vec addend = load(from + d);
#endif
        store(to + d, load(to + d) * factor + addend);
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
