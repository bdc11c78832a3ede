// One call as the kernels see it: sizes, options and views of XLA's buffers, all checked by the handlers.
//
// Letters: B batch, T query length, S key length, N query heads, K key/value heads, D head dim, Dv value head dim.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace jax_attn::cpu {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Half-open, and empty whenever `end` is not beyond `begin`.
struct Range {
  Index begin = 0, end = 0;

  bool empty() const { return end <= begin; }
  Index size() const { return std::max<Index>(end - begin, 0); }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  bool operator==(const Range&) const = default;
};

// The `number`th of the equal pieces into which an axis is cut.
constexpr Range piece(Index number, Index size) { return {number * size, (number + 1) * size}; }

// The numbers of the pieces that `range` touches.
inline Range pieces_of(Range range, Index size) {
  return range.empty() ? Range{} : Range{range.begin / size, ceil_div(range.end, size)};
}

enum class DType { kFloat32, kBFloat16, kFloat16, kBool };

constexpr Index bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : dtype == DType::kBool ? 1 : 2; }

// Rows of `width` contiguous elements in one of XLA's buffers.
struct Rows {
  std::byte* data;
  DType dtype;
  Index width;
  Index stride;  // In bytes, as are all strides in this file.

  template <typename Element>
  Element* row(Index i) const {
    return reinterpret_cast<Element*>(data + i * stride);
  }
};

// A query, key, value, output or one of their gradients, in any layout.
struct Sequence {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index width = 0, example_stride = 0, position_stride = 0, head_stride = 0;

  Rows from(Index example, Index head, Index position) const {
    return {data + example * example_stride + head * head_stride + position * position_stride, dtype, width,
            position_stride};
  }
};

// A bias, a mask or a bias's gradient: [B,N,T,S], where any axis may have size 1 instead.
struct PerScore {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index examples = 1, heads = 1, queries = 1, keys = 1;
  const std::int32_t* example_of = nullptr;  // [B]; when null, the call's examples are its own.

  explicit operator bool() const { return data != nullptr; }

  // Which of its examples x heads matrices serves a head of the call.
  Index matrix_of(Index example, Index head) const {
    const Index own = example_of ? std::clamp<Index>(example_of[example], 0, examples - 1) : example;
    return own * heads + (heads > 1 ? head : 0);
  }

  // One row for each query. Its width is 1 if the keys share one element.
  Rows from(Index matrix, Index query, Range columns) const {
    const Index first = (matrix * queries + (queries > 1 ? query : 0)) * keys + (keys > 1 ? columns.begin : 0);
    return {data + first * bytes_of(dtype), dtype, keys > 1 ? columns.size() : 1,
            queries > 1 ? keys * bytes_of(dtype) : 0};
  }
};

// What both passes are given. The pointers of unused options are null.
struct Call {
  Index batch, queries, keys, heads, key_heads;
  Sequence query, key, value;
  PerScore bias, mask;
  const std::int32_t *query_lengths, *key_lengths, *offsets;  // [B]
  const std::int32_t *query_segments, *key_segments;          // [B,T] and [B,S]
  const float *slopes, *sinks, *scales;                       // [B,N]
  const std::uint32_t *query_noise, *key_noise;               // [B,N,T] and [B,N,S]

  float scale;        // Unless there are `scales`.
  float soft_cap;     // 0 for none.
  Index left, right;  // The window. Unlimited is a side longer than any distance.
  std::uint32_t drop_below;
  float keep_factor;  // 1 / (1 - dropout rate)

  Index group() const { return heads / key_heads; }
  Index head_index(Index example, Index head) const { return example * heads + head; }
  float scale_of(Index example, Index head) const { return scales ? scales[head_index(example, head)] : scale; }

  // Up to this many queries, a pass over the keys is bound by memory, and the decode kernel serves.
  static constexpr Index kShortQuery = 16;
  bool is_short() const { return queries <= kShortQuery; }
};

struct ForwardCall : Call {
  Sequence output;
  float *row_max, *log_sum;  // [B,N,T]
};

struct BackwardCall : Call {
  Sequence output, d_output;                       // An output without data counts as zeros.
  const float *row_max, *log_sum, *d_log_sum_exp;  // [B,N,T]; the last may be null.
  Sequence d_query, d_key, d_value;
  Sequence d_query_sums;  // float32, for partial sums: `d_query` itself if that is float32, else a workspace.
  PerScore d_bias;        // float32. If it has one row for all queries, then it has all B x N matrices.
};

}  // namespace jax_attn::cpu
