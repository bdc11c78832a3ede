// Skinny GEMMs, for a handful of query rows. Packing the keys and values would cost more than multiplying by them, so
// they are read in place, while the `stream` prefetches the same number of bytes.
//
// int8 keys are widened to floats too. Products in 16-bit integers would need rounded queries, which would put the
// log-sum-exp outside its error bound.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/prefetch.h"

namespace jax_attn::cpu {
namespace {

// Whether so few rows read each key head that a call waits for memory. The limit grows with the head dim, since each
// dot product of `skinny_qk` ends in a sum across the lanes that costs as much as a few vectors of multiply-adds.
bool has_few_rows(const Call& call, Index queries) {
  return queries * call.group_size() <= std::clamp<Index>(call.query.width / 8, 4, Call::kShortQuery);
}

// Whether Q K^T uses `skinny_qk`, which unlike `skinny_pv` sums in a different order than `gemm`. The backward pass
// must reproduce the forward pass's scores exactly, so both passes ask here.
bool uses_skinny_qk(const Call& call, Index queries) {
  return kElementsPerWord == 1 && !call.is_tiny() && !call.is_batch_invariant && has_few_rows(call, queries);
}

// Calls `body(first_row, size)` for groups of kLargest, 4, 2 and 1 rows, where `size` is a compile-time constant.
template <int kLargest = 4, typename Body>
ALWAYS_INLINE void for_each_row_group(Index rows, Body body) {
  Index row = 0;
  if constexpr (kLargest > 4) {
    for (; row + kLargest <= rows; row += kLargest) body(row, std::integral_constant<int, kLargest>());
  }
  for (; row + 4 <= rows; row += 4) body(row, std::integral_constant<int, 4>());
  if (rows & 2) body(row, std::integral_constant<int, 2>());
  if (rows & 1) body(rows - 1, std::integral_constant<int, 1>());
}

template <int kRows, typename Element>
void skinny_qk_microkernel(Panel scores, Panel queries, RowView keys, Index count, float scale,
                           StreamPrefetcher& caller_stream) {
  constexpr int kKeys = std::min(kLanes / kRows, 8);
  StreamPrefetcher stream = caller_stream;  // A local copy can stay in registers.
  for (Index first = 0; first < count; first += kKeys) {
    const Element* key[kKeys];
    UNROLLED for (int k = 0; k < kKeys; ++k) key[k] = keys.row<Element>(std::min(first + k, count - 1));
    Vec sums[kLanes] = {};
    const auto accumulate = [&](Index d, Index remaining) __attribute__((always_inline)) {
      stream.advance<kKeys * kLanes * sizeof(Element)>();
      UNROLLED for (int k = 0; k < kKeys; ++k) {
        const Vec part = load_as_float(key[k] + d, remaining);
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r * kKeys + k] += load(queries[r] + d) * part;
      }
    };
    Index d = 0;
    for (; d + kLanes <= keys.width; d += kLanes) accumulate(d, kLanes);
    if (d < keys.width) accumulate(d, keys.width - d);

    float dots[kLanes];
    store(dots, reduce_rows<Reduction::kSum>(sums) * scale);
    UNROLLED for (int r = 0; r < kRows; ++r) std::memcpy(scores[r] + first, dots + r * kKeys, sizeof(float) * kKeys);
  }
  caller_stream = stream;
}

// scores[i][j] = scale * queries[i] . keys[j]. The queries must be padded with zeros to a whole vector.
void skinny_qk(Panel scores, Panel queries, Index rows, RowView keys, Index count, float scale,
               StreamPrefetcher& stream) {
  dispatch_cache_dtype(keys.dtype, [&]<typename Element>(Element) {
    for_each_row_group(rows, [&](Index row, auto size) {
      skinny_qk_microkernel<size, Element>(scores.from(row), queries.from(row), keys, count, scale, stream);
    });
  });
}

template <int kRows, typename Element>
void ordered_qk_microkernel(Panel scores, Panel queries, RowView keys, Index count, float scale,
                            StreamPrefetcher& caller_stream) {
  StreamPrefetcher stream = caller_stream;
  const Index words = words_for(keys.width);
  for (Index first = 0; first < count; first += kLanes) {
    for (Index begin = 0; begin < words; begin += kBlockDepth) {
      Vec sums[kRows] = {};
      for (Index word = begin; word < std::min(begin + kBlockDepth, words); word += kLanes) {
        Vec block[kLanes];
        load_transposed<Element>(block, keys, {first, count}, word, stream);
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          UNROLLED for (int r = 0; r < kRows; ++r) sums[r] =
              multiply_add(splat(queries[r][word + i]), block[i], sums[r]);
        }
      }
      UNROLLED for (int r = 0; r < kRows; ++r) {
        store(scores[r] + first, sums[r] * scale + (begin > 0 ? load(scores[r] + first) : Vec{}));
      }
    }
  }
  caller_stream = stream;
}

// Like `skinny_qk`, but with the bits that `gemm` gives. It transposes the keys in registers, once for each group of
// rows.
void ordered_qk(Panel scores, Panel queries, Index rows, RowView keys, Index count, float scale,
                StreamPrefetcher& stream) {
  dispatch_cache_dtype(keys.dtype, [&]<typename Element>(Element) {
    for_each_row_group<kRegisters / 4>(rows, [&](Index row, auto size) {
      ordered_qk_microkernel<size, Element>(scores.from(row), queries.from(row), keys, count, scale, stream);
    });
  });
}

// Computes kVectors vectors of the head dim, from `d` on. The vector may be partial only if kVectors is 1.
template <int kRows, int kVectors, typename Element>
void skinny_pv_microkernel(Panel output_accumulator, const float* row_scale, Panel weights, RowView values, Index d,
                           Index count, StreamPrefetcher& caller_stream) {
  StreamPrefetcher stream = caller_stream;
  const Index remaining = kVectors > 1 ? kLanes : values.width - d;
  Vec sums[kRows][kVectors] = {};
  for (Index j = 0; j < count; ++j) {
    stream.advance<kVectors * kLanes * sizeof(Element)>();
    const Element* from = values.row<Element>(j) + d;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vec part = load_as_float(from + v * kLanes, remaining);
      UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] += weights[r][j] * part;
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    float* to = output_accumulator[r] + d;
    const float factor = row_scale[r];
    UNROLLED for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, load(to + v * kLanes) * factor + sums[r][v]);
  }
  caller_stream = stream;
}

// output_accumulator[i] = row_scale[i] * output_accumulator[i] + sum over j of weights[i][j] * values[j].
void skinny_pv(Panel output_accumulator, const float* row_scale, Panel weights, Index rows, RowView values, Index count,
               StreamPrefetcher& stream) {
  constexpr int kVectors = kRegisters / 8;
  dispatch_cache_dtype(values.dtype, [&]<typename Element>(Element) {
    for_each_row_group(rows, [&](Index row, auto size) {
      for (Index d = 0; d < values.width;) {
        const bool is_wide = d + kVectors * kLanes <= values.width;
        auto* kernel =
            is_wide ? skinny_pv_microkernel<size, kVectors, Element> : skinny_pv_microkernel<size, 1, Element>;
        kernel(output_accumulator.from(row), row_scale + row, weights.from(row), values, d, count, stream);
        d += is_wide ? kVectors * kLanes : kLanes;
      }
    });
  });
}

}  // namespace
}  // namespace jax_attn::cpu
