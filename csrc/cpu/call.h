// One call as the kernels see it: its sizes, and checked views of its arguments, which they ask for by name.
//
// Letters: B batch, T query length, S key length, N query heads, K key/value heads, D head dim, Dv value head dim.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace jax_attn::cpu {

using Index = std::int64_t;

// Scores are computed in tiles of this many queries by this many keys, with the keys along the lanes.
constexpr Index kTile = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Half-open, and empty whenever `end` is not beyond `begin`.
struct Range {
  Index begin = 0, end = 0;

  bool empty() const { return end <= begin; }
  Index size() const { return std::max<Index>(end - begin, 0); }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // The least that holds both.
  Range operator|(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

// The `number`th of the equal pieces into which an axis is cut.
constexpr Range piece(Index number, Index size) { return {number * size, (number + 1) * size}; }

// The numbers of the pieces that `range` touches.
inline Range pieces_of(Range range, Index size) {
  return range.empty() ? Range{} : Range{range.begin / size, ceil_div(range.end, size)};
}

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kUInt8, kInt8, kFloat8, kInt32, kUInt32, kOther };

constexpr Index bytes_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype >= DType::kBool && dtype <= DType::kFloat8 ? 1 : 4;
}

// Which of an array's examples serves each of the call's. Several may share one.
struct Examples {
  Index count = 1;
  const std::int32_t* of_call = nullptr;  // [B]; when null, they are the same.

  Index operator[](Index example) const {
    return of_call ? std::clamp<Index>(of_call[example], 0, count - 1) : example;
  }
};

// Rows of `width` contiguous elements in one of XLA's buffers.
struct Rows {
  std::byte* data;
  DType dtype;
  Index width;
  Index stride;                         // In bytes, as are all strides in this file.
  const std::int32_t* slots = nullptr;  // Where each row lies, unless they follow one another.

  template <typename Element>
  Element* row(Index i) const {
    return reinterpret_cast<Element*>(data + (slots ? slots[i] : i) * stride);
  }
};

using Shape = std::array<Index, 4>;  // Batch, length, heads and head dim, whatever their order in memory.

// Where an array has its batch, sequence and head axes. The head dim is always last.
struct Layout {
  int batch_axis, length_axis, head_axis;

  Shape to_batch_major(std::span<const Index> shape) const {
    return {shape[batch_axis], shape[length_axis], shape[head_axis], shape[3]};
  }
};

// A query, key, value, output or one of their gradients, in any layout.
struct Sequence {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index width = 0, example_stride = 0, position_stride = 0, head_stride = 0;
  Examples examples = {};
  const Index* origins =
      nullptr;  // [B]: how many bytes on each example begins, in a stack of layers or a ragged batch.

  Rows from(Index example, Index head, Index position) const {
    std::byte* first = data + examples[example] * example_stride + (origins ? origins[example] : 0);
    return {first + head * head_stride + position * position_stride, dtype, width, position_stride};
  }

  Rows at(Index example, Index head, const std::int32_t* slots) const {
    Rows rows = from(example, head, 0);
    rows.slots = slots;
    return rows;
  }

  // Whether one token's rows of neighbouring heads follow each other in memory, as in every layout but heads-first.
  bool has_adjacent_heads() const { return head_stride == width * bytes_of(dtype); }
};

// Where a cache keeps each key: in a page of a pool, or else in the slot of its own number.
struct Pages {
  const std::int32_t* table = nullptr;  // [B, entries]
  Index entries = 0, size = 1, count = 0;

  // Writes a slot for each of these keys. Whatever the table holds, they lie within the pool.
  void find(Index example, Range keys, std::int32_t* slots) const;
};

// A bias, a mask or a bias's gradient: [B,N,T,S], where any axis may have size 1 instead.
struct PerScore {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Examples examples = {};
  Index heads = 1, queries = 1, keys = 1;

  explicit operator bool() const { return data != nullptr; }

  // It has a T x S matrix for each of its examples and heads, and one of them serves each head of the call.
  Index matrices() const { return examples.count * heads; }
  Index elements() const { return matrices() * queries * keys; }
  Index matrix_of(Index example, Index head) const { return examples[example] * heads + (heads > 1 ? head : 0); }

  // One row for each query. Its width is 1 if the keys share one element.
  Rows from(Index matrix, Index query, Range columns) const {
    const Index first = (matrix * queries + (queries > 1 ? query : 0)) * keys + (keys > 1 ? columns.begin : 0);
    return {data + first * bytes_of(dtype), dtype, keys > 1 ? columns.size() : 1,
            queries > 1 ? keys * bytes_of(dtype) : 0};
  }
};

// [B, N, entries], where B and N may be 1 instead. The entries may have several axes.
struct Table {
  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  Index examples = 1, heads = 1, entries = 0;
  const std::int32_t* firsts = nullptr;  // [B]: where each example's entries begin, if a ragged batch shares a row.

  explicit operator bool() const { return data != nullptr; }
  Index row_of(Index example, Index head) const {
    return (examples > 1 ? example : 0) * heads + (heads > 1 ? head : 0);
  }

  // Where `count` of an example's entries lie in its row, from its own `entry` on.
  Index place_of(Index example, Index entry, Index count) const {
    return firsts ? std::clamp<Index>(firsts[example] + entry, 0, entries - count) : entry;
  }

  template <typename T>
  T* row(Index number) const {
    return reinterpret_cast<T*>(data) + number * entries;
  }
};

// A buffer or a number, as XLA hands it over.
struct Argument {
  std::string_view name;
  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  std::span<const Index> shape = {};
  double number = 0;
  mutable bool is_read = false;
};

// Throws std::invalid_argument.
void require(bool condition, std::string_view name, const char* complaint);

// The arguments have the names that jax_attn/_problem gives them, and `axes` are in its letters, with q for the query's
// own examples. Each view checks what it is made from, and is null or empty if the call has no such argument. Kernels
// ask before they start any thread.
class Call {
 public:
  explicit Call(std::vector<Argument> arguments);
  Call(const Call&) = delete;  // Its views point into it.

  Index batch, queries, keys, heads, key_heads;
  Sequence query, key, value;

  // How a cache is stored: see jax_attn/_problem/storage.py. Only the forward kernels read these.
  bool is_stored, is_ragged;
  Pages pages;
  Sequence key_scales, value_scales;  // float32, of width 1.

  // Whether the keys and values are the bfloat16 that they seem, as the query is.
  bool is_all_bfloat16() const;

  // An example's rows in the query and in the results: all, unless the batch is ragged. They are numbered from 0.
  Index rows_of(Index example) const { return is_ragged ? ragged_rows_[example].size() : queries; }
  Index first_row_of(Index example) const { return is_ragged ? ragged_rows_[example].begin : 0; }

  // What a work item may keep while the other side streams past, unless the call has been tuned. Measured on Zen 4:
  // overflowing the L2 cache a little costs less than packing the other side more often.
  static constexpr Index kResidentBytes = 1280 << 10;
  Index resident_bytes;

  Index group() const { return heads / key_heads; }
  Index head_index(Index example, Index head) const { return example * heads + head; }

  // Up to this many queries, a pass over the keys is bound by memory, and the decode kernel serves.
  static constexpr Index kShortQuery = 16;
  bool is_short() const { return queries <= kShortQuery; }
  bool is_short(Index example) const { return rows_of(example) <= kShortQuery; }

  // Up to these sizes a head is too little for a tile, and the kernels for tiny sequences take several at once.
  static constexpr Index kTinyLength = 32, kTinyWidth = 64, kTinyVolume = 12 << 10;
  static bool is_tiny(Index queries, Index keys, Index width) {
    return std::max(queries, keys) <= kTinyLength && width <= kTinyWidth && queries * keys * width <= kTinyVolume;
  }
  bool is_tiny() const { return !is_stored && is_tiny(queries, keys, std::max(query.width, value.width)); }

  double number(const char* name, double otherwise) const;

  template <typename T>
  T* array(const char* name, std::string_view axes) const {
    constexpr DType kDType = std::is_same_v<T, float> ? DType::kFloat32
                             : std::is_signed_v<T>    ? DType::kInt32
                                                      : DType::kUInt32;
    static_assert(sizeof(T) == 4);
    return reinterpret_cast<T*>(data(name, axes, kDType));
  }

  // In the query's dtype or in float32. `axes` are batch-major, whatever the layout is.
  Sequence sequence(const char* name, std::string_view axes) const;

  // What must be added to a 16-bit output to undo its rounding. It has data only for precise gradients.
  Sequence remainder() const;

  // Boolean if `is_mask`, and otherwise of any float dtype.
  PerScore per_score(const char* name, bool is_mask) const;

  Table table(const char* name) const;

  // The output, with what makes its rows the query's. `origins` is the memory for that.
  Sequence output(std::vector<Index>& origins) const;

  void require_present(const char* name) const;

  // So that no option is ever ignored.
  void require_all_read() const;

 private:
  const Argument* find(std::string_view name) const;
  Index size_of(char axis) const;
  std::byte* data(const char* name, std::string_view axes, DType dtype) const;
  Examples examples_of(const char* name, Index count) const;
  void read_ragged_rows();
  Layout layout_of(const std::string& name) const;
  Shape stored_shape(const Argument& argument) const;
  void read_stored(Index slots);
  Sequence stored(const char* name, Index slots, Index width, std::vector<Index>& origins) const;
  Sequence view_of(const Argument& argument, const Shape& shape, const Layout& layout) const;

  const std::vector<Argument> arguments_;
  const Layout query_layout_,
      key_layout_;  // They differ for a heads-first query over pages, which are always token-major.
  std::vector<Range> ragged_rows_;
  std::vector<Index> query_origins_, stored_origins_[4];
};

}  // namespace jax_attn::cpu
