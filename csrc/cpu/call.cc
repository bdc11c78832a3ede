// Builds the views of a call's arguments, and validates every shape, dtype and index on the way.
#include "cpu/call.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>

namespace jax_attn::cpu {
namespace {

bool is_float(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

void require_rank(const Argument& argument, std::size_t rank) {
  const auto& shape = argument.shape;
  require(shape.size() == rank && *std::min_element(shape.begin(), shape.end()) > 0, argument.name,
          "has the wrong shape");
}

// The tokens of sequence `number` that lie within the axis. Even with corrupt `bounds`, they begin where the `previous`
// sequence ends or later, so no two work items write the same row.
Range next_sequence(const std::int32_t* bounds, Index number, Range previous, Index axis) {
  const Index begin = std::clamp<Index>(bounds[number], previous.end, axis);
  return {begin, std::clamp<Index>(bounds[number + 1], begin, axis)};
}

}  // namespace

void require(bool condition, std::string_view name, const char* message) {
  if (!condition) throw std::invalid_argument("`" + std::string(name) + "` " + message);
}

void PageTable::find_slots(Index example, Range keys, std::int32_t* slots) const {
  if (!table) return std::iota(slots, slots + keys.size(), keys.begin);
  const Range entry_range = intervals_covering(keys, size);
  for (Index number = entry_range.begin; number < entry_range.end; ++number) {
    const Range page_keys = nth_interval(number, size) & keys;
    const Index page = std::clamp<Index>(table[example * entries + number], 0, count - 1);
    std::iota(slots + (page_keys.begin - keys.begin), slots + (page_keys.end - keys.begin),
              (page - number) * size + page_keys.begin);
  }
}

Call::Call(std::vector<Argument> arguments)
    : arguments_(std::move(arguments)), query_layout_(layout_of("query")), key_layout_(layout_of("key")) {
  reads_kv_cache = constant("is_stored", 0);
  const std::size_t has_layers = reads_kv_cache && find("layers");
  for (const char* name : {"query", "key", "value"}) {
    require_present(name);
    require_rank(*find(name), 4 + (*name != 'q' && has_layers));
  }
  const auto query_shape = query_layout_.to_batch_major(find("query")->shape);
  const auto key_shape = cache_shape(*find("key"));
  batch = query_shape[0], queries = query_shape[1], heads = query_shape[2];
  keys = key_shape[1], key_heads = key_shape[2];
  require(heads % key_heads == 0, "key", "has heads that do not divide the query's");
  require(is_float(find("query")->dtype), "query", "has the wrong dtype");
  query.dtype = find("query")->dtype, query.width = query_shape[3], value.width = find("value")->shape.back();
  batch_axis_ = query_batch_axis_ = batch, query_axis_ = queries, key_axis_ = keys;
  is_batch_invariant = constant("batch_invariant", 0);
  read_ragged_rows();
  read_packed_sequences();
  query = tensor("query", "btnd");

  if (reads_kv_cache) {
    read_kv_cache(key_shape[1]);
  } else {
    for (const char* name : {"key", "value"}) require(find(name)->dtype == query.dtype, name, "has the wrong dtype");
    key = tensor("key", "bskd");
    value = tensor("value", "bskv");
  }
  read_indices();
  if (reads_kv_cache || is_sparse()) read_latent_width();
  resident_bytes = Index(std::fmin(std::fmax(constant("resident_bytes", kResidentBytes), 0), 1 << 30));
  find("ballast");  // An unused operand that makes XLA dispatch the call asynchronously. This marks it as read.
}

Layout Call::layout_of(const std::string& name) const {
  const auto axis = [&](const char* suffix, int fallback) {
    const double found = constant((name + suffix).c_str(), fallback);
    require(found == 0 || found == 1 || found == 2, name + suffix, "is out of range");
    return int(found);
  };
  const int batch_axis = axis("_batch_axis", 0), length_axis = axis("_length_axis", 1);
  require(batch_axis != length_axis, name + "_length_axis", "is the batch axis");
  return {batch_axis, length_axis, 3 - batch_axis - length_axis};
}

void Call::read_ragged_rows() {
  const Argument* found = reads_kv_cache ? find("query_starts") : nullptr;
  if (!(is_ragged = found)) return;
  require_rank(*found, 1);
  require_present("query_lengths");
  batch = batch_axis_ = found->shape[0];
  const auto *starts = array<std::int32_t>("query_starts", "b"), *lengths = array<std::int32_t>("query_lengths", "b");
  for (Index example = 0; example < batch; ++example) {
    const Index start = std::clamp<Index>(starts[example], 0, queries);
    ragged_rows_.push_back(Range{start, start + lengths[example]} & Range{0, queries});
  }
}

void Call::read_packed_sequences() {
  const Argument* query_bounds = reads_kv_cache ? nullptr : find("query_bounds");
  if (!query_bounds) return;
  require_present("key_bounds");
  const Argument* key_bounds = find("key_bounds");
  for (const char* name :
       {"query_lengths", "key_lengths", "offsets", "query_positions", "query_segments", "bias", "mask"}) {
    require(!find(name), name, "does not go with `query_bounds`");
  }
  for (const Argument* each : {query_bounds, key_bounds}) {
    require_rank(*each, 2);
    const bool fits = each->shape[0] == batch && each->shape[1] == query_bounds->shape[1];
    require(fits && each->dtype == DType::kInt32, each->name, "has the wrong type");
  }

  std::vector<PackedSequence> gaps;
  const Index bounds = query_bounds->shape[1];
  queries = keys = 1;
  for (Index entry = 0; entry < batch_axis_; ++entry) {
    const auto* of_queries = reinterpret_cast<const std::int32_t*>(query_bounds->data) + entry * bounds;
    const auto* of_keys = reinterpret_cast<const std::int32_t*>(key_bounds->data) + entry * bounds;
    Range last_queries, last_keys;
    const auto add_gap = [&](Range gap_queries, Range gap_keys) {
      if (!gap_queries.empty() || !gap_keys.empty()) gaps.push_back({entry, gap_queries, gap_keys, 0, true});
    };
    for (Index number = 0; number + 1 < bounds; ++number) {
      const Range own_queries = next_sequence(of_queries, number, last_queries, query_axis_);
      const Range own_keys = next_sequence(of_keys, number, last_keys, key_axis_);
      add_gap({last_queries.end, own_queries.begin}, {last_keys.end, own_keys.begin});
      last_queries = own_queries, last_keys = own_keys;
      if (own_queries.empty() && own_keys.empty()) continue;
      // The last query is at the last key, even if the arrays are a shard that holds neither.
      const Index offset = (of_keys[number + 1] - own_keys.begin) - (of_queries[number + 1] - own_queries.begin);
      packed.push_back({entry, own_queries, own_keys, offset, false});
      queries = std::max(queries, own_queries.size()), keys = std::max(keys, own_keys.size());
    }
    add_gap({last_queries.end, query_axis_}, {last_keys.end, key_axis_});
  }

  // The padding becomes further examples, none longer than the longest sequence.
  for (const PackedSequence& gap : gaps) {
    const auto piece = [](Range all, Index number, Index size) {
      const Index begin = std::min(all.begin + number * size, all.end);
      return Range{begin, std::min(begin + size, all.end)};
    };
    const Index pieces = std::max(ceil_div(gap.queries.size(), queries), ceil_div(gap.keys.size(), keys));
    for (Index number = 0; number < pieces; ++number)
      packed.push_back({gap.entry, piece(gap.queries, number, queries), piece(gap.keys, number, keys), 0, true});
  }
  batch = std::ssize(packed);
}

void Call::read_indices() {
  const Argument* found = find("indices");
  if (!found) return;
  for (const char* name : {"bias", "mask", "slopes", "score_mod", "mask_mod", "query_noise", "query_positions",
                           "query_bounds", "query_starts", "batch_invariant", "directions"}) {
    require(!find(name), name, "does not go with `indices`");
  }
  require_rank(*found, 4);
  const Shape shape = query_layout_.to_batch_major(found->shape);
  require(found->dtype == DType::kInt32 && shape[1] == queries && (shape[2] == 1 || shape[2] == key_heads), "indices",
          "has the wrong type");
  indices = view_of(*found, shape, query_layout_);
  if (shape[2] == 1) indices.head_stride = 0;
  const double size = constant("block_size", 1);
  require(size >= 1 && size <= INT32_MAX && keys <= INT32_MAX, "block_size", "is out of range");
  block_size = size;
}

void Call::read_latent_width() {
  const double width = constant("latent_width", value.width);
  require(width >= 1 && width <= value.width, "latent_width", "is out of range");
  is_latent = find("latent_width");
  require(!is_latent || width <= key.width, "latent_width", "is out of range");
  value.width = width;
}

// Makes each example of a view start at its own first row, if the examples lie end to end along its `length_axis`.
TensorView Call::at_first_rows(TensorView view, char length_axis) const {
  if (!is_packed() && !(is_ragged && length_axis == 't')) return view;
  std::vector<Index>& offsets = example_offsets_.emplace_back();
  for (Index example = 0; example < batch; ++example) {
    const Range rows = length_axis == 't' ? query_rows(example) : key_rows(example);
    const Index entry = is_packed() ? view.examples[packed[example].entry] : 0;
    offsets.push_back(entry * view.example_stride + rows.begin * view.position_stride);
  }
  if (is_packed()) view.example_stride = 0, view.examples = {batch};
  view.example_offsets = offsets.data();
  return view;
}

void Call::read_kv_cache(Index slots) {
  if (const Argument* table = find("page_table")) {
    require_rank(*table, 2);
    require(table->dtype == DType::kInt32 && table->shape[0] == batch, "page_table", "has the wrong type");
    const double size = constant("page_size", 0);
    require(size >= 1 && size <= slots && slots <= INT32_MAX, "page_size", "is out of range");
    pages = {reinterpret_cast<const std::int32_t*>(table->data), table->shape[1], Index(size), slots / Index(size)};
    keys = key_axis_ = pages.entries * pages.size;
  }
  key = cache_tensor("key", slots, query.width);
  value = cache_tensor("value", slots, value.width);
  key_scales = cache_tensor("key_scales", slots, 0);
  value_scales = cache_tensor("value_scales", slots, 0);
}

// The batch-major shape of keys, values or their scales, without the layer axis. A single pool of pages may arrive as
// [pages, page size, K, D], and is then flattened to one example.
Shape Call::cache_shape(const Argument& argument) const {
  const auto shape = argument.shape.last(4);
  if (!reads_kv_cache || !constant((std::string(argument.name) + "_is_pages").c_str(), 0))
    return key_layout_.to_batch_major(shape);
  return {1, shape[0] * shape[1], shape[2], shape[3]};
}

// Returns a view of the KV cache's keys or values. With a `width` of 0 the array holds quantisation scales instead,
// which may be broadcast over slots and layers.
TensorView Call::cache_tensor(const char* name, Index slots, Index width) const {
  const Argument* found = find(name);
  if (!found) return {};
  const auto* layers = array<std::int32_t>("layers", "b");
  require_rank(*found, 4 + bool(layers));
  const auto shape = cache_shape(*found);
  const DType dtype = found->dtype;
  const bool is_shared = width == 0 && shape[1] == 1;
  require((is_shared || shape[1] == slots) && shape[2] == key_heads && shape[3] == std::max<Index>(width, 1), name,
          "has the wrong shape");
  require(width ? is_float(dtype) || dtype == DType::kInt8 || dtype == DType::kFloat8 : dtype == DType::kFloat32, name,
          "has the wrong dtype");
  TensorView result = view_of(*found, shape, key_layout_);
  if (is_shared) result.position_stride = 0;
  if (!layers) return result;
  std::vector<Index>& example_offsets = example_offsets_.emplace_back();
  const Index layer_bytes = shape[0] * shape[1] * shape[2] * shape[3] * bytes_of(dtype);
  for (Index example = 0; example < batch; ++example) {
    example_offsets.push_back(std::clamp<Index>(layers[example], 0, found->shape[0] - 1) * layer_bytes);
  }
  result.example_offsets = example_offsets.data();
  return result;
}

bool Call::fits_bfloat16() const {
  const auto fits = [](const TensorView& each) { return each.dtype == DType::kBFloat16 || bytes_of(each.dtype) == 1; };
  return fits(query) && fits(key) && fits(value);
}

TensorView Call::remainder() const {
  const Argument* found = find("output_remainder");
  if (!found) return {};
  require(found->dtype == DType::kBFloat16, "output_remainder", "has the wrong dtype");
  const Argument* output = find("output");
  require(output && !is_ragged && std::ranges::equal(found->shape, output->shape), "output_remainder",
          "has the wrong shape");
  require_rank(*found, 4);
  return at_first_rows(view_of(*found, query_layout_.to_batch_major(found->shape), query_layout_), 't');
}

TensorView Call::output() const {
  require_present("output");
  const TensorView result = tensor("output", "btnv");
  require(result.examples.count == query.examples.count, "output", "has the wrong shape");
  return result;
}

TensorView Call::workspace() const {
  require_present("workspace");
  const Index row = query.width * bytes_of(DType::kFloat32), head = query_axis_ * row;
  std::byte* sums = data("workspace", "bntd", DType::kFloat32);
  return at_first_rows({sums, DType::kFloat32, query.width, heads * head, row, head}, 't');
}

TensorView Call::key_sums(const char* name, Index width) const {
  const Argument* found = find(name);
  if (!found) return {};
  require_rank(*found, 4);
  const Layout heads_first = {0, 2, 1};
  const Shape shape = heads_first.to_batch_major(found->shape);
  require(found->dtype == DType::kFloat32 && shape == Shape{shape[0], keys, key_heads, round_up(width, 16)}, name,
          "has the wrong type");
  return view_of(*found, shape, heads_first);
}

double Call::constant(const char* name, double fallback) const {
  const Argument* found = find(name);
  return found ? found->constant : fallback;
}

TensorView Call::tensor(const char* name, std::string_view axes) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(found->dtype == query.dtype || found->dtype == DType::kFloat32, name, "has the wrong dtype");
  require_rank(*found, 4);
  const Layout& layout = axes[1] == 't' ? query_layout_ : key_layout_;
  const Shape shape = layout.to_batch_major(found->shape);
  require(shape[1] == axis_size(axes[1]) && shape[2] == axis_size(axes[2]) && shape[3] == axis_size(axes[3]), name,
          "has the wrong shape");
  return at_first_rows(view_of(*found, shape, layout), axes[1]);
}

TensorView Call::view_of(const Argument& argument, const Shape& shape, const Layout& layout) const {
  const auto stride_of = [&](int axis) {
    const int axes[] = {layout.batch_axis, layout.length_axis, layout.head_axis};
    Index bytes = shape[3] * bytes_of(argument.dtype);
    for (int at = 0; at < 3; ++at) bytes *= axes[at] > axis ? shape[at] : 1;
    return bytes;
  };
  return {.data = argument.data,
          .dtype = argument.dtype,
          .width = shape[3],
          .example_stride = stride_of(layout.batch_axis),
          .position_stride = stride_of(layout.length_axis),
          .head_stride = stride_of(layout.head_axis),
          .examples = examples_of(std::string(argument.name).c_str(), shape[0])};
}

ScoreMatrixView Call::score_matrix(const char* name, bool is_mask) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(is_mask ? found->dtype == DType::kBool : is_float(found->dtype), name, "has the wrong dtype");
  require_rank(*found, 4);
  const auto shape = found->shape;
  for (int axis = 1; axis < 4; ++axis) {
    require(shape[axis] == 1 || shape[axis] == axis_size("bnts"[axis]), name, "has the wrong shape");
  }
  return {found->data, found->dtype, examples_of(name, shape[0]), shape[1], shape[2], shape[3]};
}

OperandTable Call::table(const char* name) const {
  const Argument* found = find(name);
  if (!found) return {};
  const auto shape = found->shape;
  require(shape.size() >= 3 && (shape[0] == 1 || shape[0] == batch_axis_) && (shape[1] == 1 || shape[1] == heads), name,
          "has the wrong shape");
  const Index entries = std::accumulate(shape.begin() + 2, shape.end(), Index{1}, std::multiplies());
  require(entries > 0, name, "has the wrong shape");
  const auto* example_starts = is_ragged ? array<std::int32_t>((std::string(name) + "_firsts").c_str(), "b") : nullptr;
  return {found->data, found->dtype, shape[0], shape[1], entries, example_starts};
}

TensorView Call::key_lists(const char* name, DType dtype) const {
  require_present(name);
  const Argument& found = *find(name);
  require(found.dtype == dtype, name, "has the wrong dtype");
  require_rank(found, 4);
  const Shape shape = query_layout_.to_batch_major(found.shape);
  require(shape[1] == query_axis_ && shape[2] == key_heads, name, "has the wrong shape");
  return view_of(found, shape, query_layout_);
}

void Call::require_present(const char* name) const { require(find(name), name, "is missing"); }

void Call::require_all_read() const {
  for (const Argument& argument : arguments_) require(argument.is_read, argument.name, "is unknown to the kernels");
}

const Argument* Call::find(std::string_view name) const {
  const auto found = std::find_if(arguments_.begin(), arguments_.end(), [&](auto& each) { return each.name == name; });
  if (found == arguments_.end()) return nullptr;
  found->is_read = true;
  return &*found;
}

Index Call::axis_size(char axis) const {
  const Index sizes[] = {batch_axis_, query_axis_, key_axis_,         heads,        key_heads,
                         query.width, value.width, query_batch_axis_, indices.width};
  return sizes[std::string_view("btsnkdvqc").find(axis)];
}

Index Call::size_of(std::string_view axes) const {
  Index size = 1;
  for (const char axis : axes) size *= axis_size(axis);
  return size;
}

std::byte* Call::data(const char* name, std::string_view axes, DType dtype) const {
  const Argument* found = find(name);
  if (!found) return nullptr;
  require(found->dtype == dtype, name, "has the wrong dtype");
  const auto fits = [&](char axis, Index size) { return size == axis_size(axis); };
  require(std::equal(axes.begin(), axes.end(), found->shape.begin(), found->shape.end(), fits), name,
          "has the wrong shape");
  return found->data;
}

ExampleMap Call::examples_of(const char* name, Index count) const {
  const auto* indices = array<std::int32_t>((std::string(name) + "_examples").c_str(), "b");
  require(indices || count == batch_axis_, name, "has the wrong shape");
  return {count, indices};
}

}  // namespace jax_attn::cpu
