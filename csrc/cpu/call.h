// One FFI call as the kernels see it: its sizes, and validated views of its arguments, which kernels look up by name.
//
// Letters: B batch, T query length, S key length, N query heads, K key/value heads, D head dim, Dv value head dim. An
// "example" is one entry of the batch.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace jax_attn::cpu {

using Index = std::int64_t;

// Scores are computed in tiles of this many queries by this many keys. Keys run along the SIMD lanes.
constexpr Index kTile = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The half-open interval [begin, end). `&` intersects two ranges.
struct Range {
  Index begin = 0, end = 0;

  bool empty() const { return end <= begin; }
  Index size() const { return std::max<Index>(end - begin, 0); }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range operator+(Index shift) const { return {begin + shift, end + shift}; }
  // The smallest range that contains both ranges.
  Range operator|(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

// Interval `number` of an axis that is cut into intervals of `size` elements, such as tiles, pages or splits.
constexpr Range nth_interval(Index number, Index size) { return {number * size, (number + 1) * size}; }

// The numbers of the intervals of `size` elements that overlap `range`.
inline Range intervals_covering(Range range, Index size) {
  return range.empty() ? Range{} : Range{range.begin / size, ceil_div(range.end, size)};
}

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kUInt8, kInt8, kFloat8, kInt32, kUInt32, kOther };

constexpr Index bytes_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype >= DType::kBool && dtype <= DType::kFloat8 ? 1 : 4;
}

// Maps the call's examples to an array's batch indices, so that an array can be broadcast over several examples.
struct ExampleMap {
  Index count = 1;
  const std::int32_t* indices = nullptr;  // [B]. Null means the identity map.

  Index operator[](Index example) const {
    return indices ? std::clamp<Index>(indices[example], 0, count - 1) : example;
  }
};

// A strided view of rows in one of XLA's buffers. Each row has `width` contiguous elements.
struct RowView {
  std::byte* data;
  DType dtype;
  Index width;
  Index stride;                         // In bytes, as are all strides in this file.
  const std::int32_t* slots = nullptr;  // If not null, row i is at index slots[i], as in a paged KV cache.

  template <typename Element>
  Element* row(Index i) const {
    return reinterpret_cast<Element*>(data + (slots ? slots[i] : i) * stride);
  }
};

using Shape = std::array<Index, 4>;  // Batch, length, heads and head dim, regardless of their order in memory.

// Where an array has its batch, sequence and head axes. The head dim is always last.
struct Layout {
  int batch_axis, length_axis, head_axis;

  Shape to_batch_major(std::span<const Index> shape) const {
    return {shape[batch_axis], shape[length_axis], shape[head_axis], shape[3]};
  }
};

// A strided view of a query, key, value or output, or of one of their gradients, in any layout.
struct TensorView {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index width = 0, example_stride = 0, position_stride = 0, head_stride = 0;
  ExampleMap examples = {};
  // [B] or null: an extra byte offset for each example, which selects its layer of a stacked KV cache, or its first
  // row in a ragged or packed batch.
  const Index* example_offsets = nullptr;

  // The rows of one head, from `position` on.
  RowView from(Index example, Index head, Index position) const {
    std::byte* first = data + examples[example] * example_stride + (example_offsets ? example_offsets[example] : 0);
    return {first + head * head_stride + position * position_stride, dtype, width, position_stride};
  }

  // The rows of one position, from `head` on.
  RowView across_heads(Index example, Index head, Index position) const {
    RowView rows = from(example, head, position);
    rows.stride = head_stride;
    return rows;
  }

  // The rows of one head that lie in these `slots` of a KV cache.
  RowView at(Index example, Index head, const std::int32_t* slots) const {
    RowView rows = from(example, head, 0);
    rows.slots = slots;
    return rows;
  }
};

// Maps keys to the slots of a KV cache. Without a table the cache is contiguous, and key j is in slot j.
struct PageTable {
  const std::int32_t* table = nullptr;  // [B, entries] page numbers, into a pool of `count` pages of `size` slots.
  Index entries = 0, size = 1, count = 0;

  // Writes the slot of each of `keys`. Page numbers are clamped, so even a corrupt table gives slots within the pool.
  void find_slots(Index example, Range keys, std::int32_t* slots) const;
};

// A view of a bias, a dense mask or a bias's gradient: [B,N,T,S], where any axis may be broadcast from size 1.
struct ScoreMatrixView {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  ExampleMap examples = {};
  Index heads = 1, queries = 1, keys = 1;

  explicit operator bool() const { return data != nullptr; }

  // The array holds one T x S matrix for each of its own examples and heads. `matrix_of` finds the one for a head of
  // the call.
  Index matrices() const { return examples.count * heads; }
  Index elements() const { return matrices() * queries * keys; }
  Index matrix_of(Index example, Index head) const { return examples[example] * heads + (heads > 1 ? head : 0); }

  // The rows of a matrix from `query` on, restricted to `columns`. They have width 1 if the key axis is broadcast.
  RowView from(Index matrix, Index query, Range columns) const {
    const Index first = (matrix * queries + (queries > 1 ? query : 0)) * keys + (keys > 1 ? columns.begin : 0);
    return {data + first * bytes_of(dtype), dtype, keys > 1 ? columns.size() : 1,
            queries > 1 ? keys * bytes_of(dtype) : 0};
  }
};

// A view of an array that belongs to a user's function: [B, N, entries], where B and N may be broadcast from size 1.
// Any further axes are flattened into the entries.
struct OperandTable {
  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  Index examples = 1, heads = 1, entries = 0;
  // [B] or null: each example's first entry, when the examples of a ragged batch share one row.
  const std::int32_t* example_starts = nullptr;

  explicit operator bool() const { return data != nullptr; }
  Index row_of(Index example, Index head) const {
    return (examples > 1 ? example : 0) * heads + (heads > 1 ? head : 0);
  }

  // The offset within the row of an example's `entry`, clamped so that `count` entries can be read from there.
  Index entry_offset(Index example, Index entry, Index count) const {
    return example_starts ? std::clamp<Index>(example_starts[example] + entry, 0, entries - count) : entry;
  }

  template <typename T>
  T* row(Index number) const {
    return reinterpret_cast<T*>(data) + number * entries;
  }
};

// One sequence of a packed (varlen) call.
struct PackedSequence {
  Index entry;          // Its index on the arrays' batch axis.
  Range queries, keys;  // Its tokens on their length axes.
  Index offset;         // The position of its first query among its keys.
  bool is_padding;      // Whether these tokens belong to no sequence, so that their results are only cleared.
};

// A named buffer or scalar constant, as XLA passes it.
struct Argument {
  std::string_view name;
  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  std::span<const Index> shape = {};
  double constant = 0;
  mutable bool is_read = false;
};

// Throws std::invalid_argument with "`name` message" unless `condition` holds.
void require(bool condition, std::string_view name, const char* message);

// Arguments have the names that the Python side gives them. `axes` spell a shape in the lower-case letters above, with
// v for Dv, q for the query's own batch size and c for the entries in a list of keys. Each accessor validates its
// argument, and returns a null or empty view if the call has no such argument. Kernels must call the accessors before
// they start any thread.
class Call {
 public:
  explicit Call(std::vector<Argument> arguments);
  Call(const Call&) = delete;  // The views point into this object.

  Index batch, queries, keys, heads, key_heads;
  TensorView query, key, value;

  // Whether a row's bits must not depend on the other rows. Every forward kernel then does the same arithmetic.
  bool is_batch_invariant;

  // In a packed call, sequences lie end to end along the arrays' length axes. Kernels treat it as a padded batch whose
  // examples are those sequences: `batch` counts them, and `queries` and `keys` are the longest lengths.
  std::vector<PackedSequence> packed;
  bool is_packed() const { return !packed.empty(); }

  // How the KV cache is stored: paged, quantised, stacked by layer, or with a ragged (varlen) batch of queries. Only
  // the forward kernels read these.
  bool reads_kv_cache, is_ragged;
  PageTable pages;
  TensorView key_scales, value_scales;  // float32, of width 1.

  // Sparse attention: int32 [B,T,K,count] lists, each of whose entries names `block_size` consecutive keys.
  TensorView indices;
  Index block_size = 1;
  bool is_sparse() const { return indices.data; }

  // Whether the values are the first features of the keys, as in MLA.
  bool is_latent = false;

  // Whether bfloat16 holds the query, keys and values exactly, as it does those of an int8 or float8 cache.
  bool fits_bfloat16() const;

  // Which rows an example has in the query and in the keys, padding included, and how many. Only in a ragged or packed
  // batch are they not all T and S. Kernels number an example's rows from 0.
  Range query_rows(Index example) const {
    return is_packed() ? packed[example].queries : is_ragged ? ragged_rows_[example] : Range{0, queries};
  }
  Range key_rows(Index example) const { return is_packed() ? packed[example].keys : Range{0, keys}; }
  Index rows_of(Index example) const { return query_rows(example).size(); }
  Index keys_of(Index example) const { return key_rows(example).size(); }

  // Where an example's elements are, or begin, in arrays of [B], [B,N], [B,N,T] and [B,N,S].
  Index example_index(Index example) const { return is_packed() ? packed[example].entry : example; }
  Index head_index(Index example, Index head) const { return example_index(example) * heads + head; }
  Index query_index(Index example, Index head) const {
    return head_index(query.examples[example], head) * query_axis_ + query_rows(example).begin;
  }
  Index key_index(Index example, Index head) const {
    return head_index(example, head) * key_axis_ + key_rows(example).begin;
  }

  // The number of elements in an array with these `axes`.
  Index size_of(std::string_view axes) const;

  // The size of the block that a work item keeps in cache (queries in the forward pass, keys in the backward pass)
  // while it streams over the other operand, unless the call has been tuned. Measured on Zen 4: overflowing the L2
  // cache a little costs less than packing the streamed operand more often.
  static constexpr Index kResidentBytes = 1280 << 10;
  Index resident_bytes;

  // The number of query heads for each key head (GQA).
  Index group_size() const { return heads / key_heads; }

  // With up to this many queries, the forward pass is memory-bound and uses the decode kernel.
  static constexpr Index kShortQuery = 16;
  bool is_short() const { return queries <= kShortQuery; }
  // Only a ragged batch chooses between the two kernels for each example.
  Index rows_for_kernel_choice(Index example) const { return is_ragged ? rows_of(example) : queries; }
  bool is_short(Index example) const { return rows_for_kernel_choice(example) <= kShortQuery; }

  // Up to these sizes one head would leave a tile nearly empty, so the kernels in tiny.h process several at once.
  static constexpr Index kTinyLength = 32, kTinyWidth = 64, kTinyVolume = 12 << 10;
  static bool is_tiny(Index queries, Index keys, Index width) {
    return std::max(queries, keys) <= kTinyLength && width <= kTinyWidth && queries * keys * width <= kTinyVolume;
  }
  bool is_tiny() const {
    return !reads_kv_cache && !is_sparse() && is_tiny(queries, keys, std::max(query.width, value.width));
  }

  // Returns a scalar constant, or `fallback` if the call has none of that name.
  double constant(const char* name, double fallback) const;

  template <typename T>
  T* array(const char* name, std::string_view axes) const {
    constexpr DType kDType = std::is_same_v<T, float> ? DType::kFloat32
                             : std::is_signed_v<T>    ? DType::kInt32
                                                      : DType::kUInt32;
    static_assert(sizeof(T) == 4);
    return reinterpret_cast<T*>(data(name, axes, kDType));
  }

  // Returns a view of a rank-4 array in the query's dtype or in float32. `axes` are batch-major, whatever the layout.
  TensorView tensor(const char* name, std::string_view axes) const;

  // The rounding error of a 16-bit output: adding it restores the unrounded value. It has data only when precise
  // gradients are requested.
  TensorView remainder() const;

  // The array must be boolean if `is_mask`, and otherwise of any float dtype.
  ScoreMatrixView score_matrix(const char* name, bool is_mask) const;

  OperandTable table(const char* name) const;

  // An array that must be present, with a list for each query and key head: [B,T,K,count] in the query's layout.
  TensorView key_lists(const char* name, DType dtype) const;

  TensorView output() const;

  // The float32 sums of a 16-bit dQ. They are heads-first in every layout, so that a tile's rows are adjacent.
  TensorView workspace() const;

  // The float32 sums of a sparse call's dK or dV. They are heads-first too, and padded to rows of whole cache lines.
  TensorView key_sums(const char* name, Index width) const;

  void require_present(const char* name) const;

  // Throws if the kernel did not look up every argument, so that no option is ever silently ignored.
  void require_all_read() const;

 private:
  const Argument* find(std::string_view name) const;
  Index axis_size(char axis) const;
  std::byte* data(const char* name, std::string_view axes, DType dtype) const;
  ExampleMap examples_of(const char* name, Index count) const;
  void read_ragged_rows();
  void read_packed_sequences();
  void read_indices();
  void read_latent_width();
  TensorView at_first_rows(TensorView view, char length_axis) const;
  Layout layout_of(const std::string& name) const;
  Shape cache_shape(const Argument& argument) const;
  void read_kv_cache(Index slots);
  TensorView cache_tensor(const char* name, Index slots, Index width) const;
  TensorView view_of(const Argument& argument, const Shape& shape, const Layout& layout) const;

  const std::vector<Argument> arguments_;
  // The two layouts differ for a heads-first query over a paged cache, whose pages are always token-major.
  const Layout query_layout_, key_layout_;
  // The sizes that the axes b, t, s and q have in the arrays. In a packed call they are not `batch`, `queries`, `keys`.
  Index batch_axis_, query_axis_, key_axis_, query_batch_axis_;
  std::vector<Range> ragged_rows_;
  mutable std::deque<std::vector<Index>> example_offsets_;  // What the views' `example_offsets` point into.
};

}  // namespace jax_attn::cpu
