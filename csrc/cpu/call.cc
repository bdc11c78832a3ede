// Makes views of a call's arguments, trusting none of them.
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

// The origins of a ragged batch's examples in one of its arrays.
const Index* at_first_rows(const Call& call, const Sequence& rows, std::vector<Index>& origins) {
  for (Index example = 0; example < call.batch; ++example) {
    origins.push_back(call.first_row_of(example) * rows.position_stride);
  }
  return origins.data();
}

}  // namespace

void require(bool condition, std::string_view name, const char* complaint) {
  if (!condition) throw std::invalid_argument("`" + std::string(name) + "` " + complaint);
}

void Pages::find(Index example, Range keys, std::int32_t* slots) const {
  if (!table) return std::iota(slots, slots + keys.size(), keys.begin);
  const Range numbers = pieces_of(keys, size);
  for (Index number = numbers.begin; number < numbers.end; ++number) {
    const Range own = piece(number, size) & keys;
    const Index page = std::clamp<Index>(table[example * entries + number], 0, count - 1);
    std::iota(slots + (own.begin - keys.begin), slots + (own.end - keys.begin), (page - number) * size + own.begin);
  }
}

Call::Call(std::vector<Argument> arguments)
    : arguments_(std::move(arguments)), query_layout_(layout_of("query")), key_layout_(layout_of("key")) {
  is_stored = number("is_stored", 0);
  const std::size_t has_layers = is_stored && find("layers");
  for (const char* name : {"query", "key", "value"}) {
    require_present(name);
    require_rank(*find(name), 4 + (*name != 'q' && has_layers));
  }
  const auto query_shape = query_layout_.to_batch_major(find("query")->shape);
  const auto key_shape = stored_shape(*find("key"));
  batch = query_shape[0], queries = query_shape[1], heads = query_shape[2];
  keys = key_shape[1], key_heads = key_shape[2];
  require(heads % key_heads == 0, "key", "has heads that do not divide the query's");
  require(is_float(find("query")->dtype), "query", "has the wrong dtype");
  query.dtype = find("query")->dtype, query.width = query_shape[3], value.width = find("value")->shape.back();
  read_ragged_rows();
  query = sequence("query", "btnd");
  if (is_ragged) query.origins = at_first_rows(*this, query, query_origins_);

  if (is_stored) {
    read_stored(key_shape[1]);
  } else {
    for (const char* name : {"key", "value"}) require(find(name)->dtype == query.dtype, name, "has the wrong dtype");
    key = sequence("key", "bskd");
    value = sequence("value", "bskv");
  }
  resident_bytes = Index(std::fmin(std::fmax(number("resident_bytes", kResidentBytes), 0), 1 << 30));
  find("ballast");  // It is there for XLA's sake.
}

Layout Call::layout_of(const std::string& name) const {
  const auto axis = [&](const char* suffix, int otherwise) {
    const double found = number((name + suffix).c_str(), otherwise);
    require(found == 0 || found == 1 || found == 2, name + suffix, "is out of range");
    return int(found);
  };
  const int batch_axis = axis("_batch_axis", 0), length_axis = axis("_length_axis", 1);
  require(batch_axis != length_axis, name + "_length_axis", "is the batch axis");
  return {batch_axis, length_axis, 3 - batch_axis - length_axis};
}

void Call::read_ragged_rows() {
  const Argument* found = is_stored ? find("query_starts") : nullptr;
  if (!(is_ragged = found)) return;
  require_rank(*found, 1);
  require_present("query_lengths");
  batch = found->shape[0];
  const auto *starts = array<std::int32_t>("query_starts", "b"), *lengths = array<std::int32_t>("query_lengths", "b");
  for (Index example = 0; example < batch; ++example) {
    const Index start = std::clamp<Index>(starts[example], 0, queries);
    ragged_rows_.push_back(Range{start, start + lengths[example]} & Range{0, queries});
  }
}

void Call::read_stored(Index slots) {
  if (const Argument* table = find("page_table")) {
    require_rank(*table, 2);
    require(table->dtype == DType::kInt32 && table->shape[0] == batch, "page_table", "has the wrong type");
    const double size = number("page_size", 0);
    require(size >= 1 && size <= slots && slots <= INT32_MAX, "page_size", "is out of range");
    pages = {reinterpret_cast<const std::int32_t*>(table->data), table->shape[1], Index(size), slots / Index(size)};
    keys = pages.entries * pages.size;
  }
  const double latent_width = number("latent_width", value.width);
  require(latent_width >= 1 && latent_width <= value.width, "latent_width", "is out of range");
  key = stored("key", slots, query.width, stored_origins_[0]);
  value = stored("value", slots, value.width, stored_origins_[1]);
  value.width = latent_width;
  key_scales = stored("key_scales", slots, 0, stored_origins_[2]);
  value_scales = stored("value_scales", slots, 0, stored_origins_[3]);
}

// The batch-major shape of keys, values or their scales, without a layer axis. A single pool of pages may come as
// [pages, page size, K, D].
Shape Call::stored_shape(const Argument& argument) const {
  const auto shape = argument.shape.last(4);
  if (!is_stored || !number((std::string(argument.name) + "_is_pages").c_str(), 0))
    return key_layout_.to_batch_major(shape);
  return {1, shape[0] * shape[1], shape[2], shape[3]};
}

// With a `width` of 0 it holds scales, which its slots and its layers may share.
Sequence Call::stored(const char* name, Index slots, Index width, std::vector<Index>& origins) const {
  const Argument* found = find(name);
  if (!found) return {};
  const auto* layers = array<std::int32_t>("layers", "b");
  require_rank(*found, 4 + bool(layers));
  const auto shape = stored_shape(*found);
  const DType dtype = found->dtype;
  const bool is_shared = width == 0 && shape[1] == 1;
  require((is_shared || shape[1] == slots) && shape[2] == key_heads && shape[3] == std::max<Index>(width, 1), name,
          "has the wrong shape");
  require(width ? is_float(dtype) || dtype == DType::kInt8 || dtype == DType::kFloat8 : dtype == DType::kFloat32, name,
          "has the wrong dtype");
  Sequence result = view_of(*found, shape, key_layout_);
  if (is_shared) result.position_stride = 0;
  if (!layers) return result;
  const Index layer_bytes = shape[0] * shape[1] * shape[2] * shape[3] * bytes_of(dtype);
  for (Index example = 0; example < batch; ++example) {
    origins.push_back(std::clamp<Index>(layers[example], 0, found->shape[0] - 1) * layer_bytes);
  }
  result.origins = origins.data();
  return result;
}

bool Call::is_all_bfloat16() const {
  const auto is_bfloat16 = [](const Sequence& each) { return each.dtype == DType::kBFloat16; };
  return is_bfloat16(query) && is_bfloat16(key) && is_bfloat16(value) && !key_scales.data && !value_scales.data;
}

Sequence Call::remainder() const {
  const Argument* found = find("output_remainder");
  if (!found) return {};
  require(found->dtype == DType::kBFloat16, "output_remainder", "has the wrong dtype");
  const Argument* output = find("output");
  require(output && !is_ragged && std::ranges::equal(found->shape, output->shape), "output_remainder",
          "has the wrong shape");
  require_rank(*found, 4);
  return view_of(*found, query_layout_.to_batch_major(found->shape), query_layout_);
}

Sequence Call::output(std::vector<Index>& origins) const {
  require_present("output");
  Sequence result = sequence("output", "btnv");
  require(result.examples.count == query.examples.count, "output", "has the wrong shape");
  if (is_ragged) result.origins = at_first_rows(*this, result, origins);
  return result;
}

double Call::number(const char* name, double otherwise) const {
  const Argument* found = find(name);
  return found ? found->number : otherwise;
}

Sequence Call::sequence(const char* name, std::string_view axes) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(found->dtype == query.dtype || found->dtype == DType::kFloat32, name, "has the wrong dtype");
  require_rank(*found, 4);
  const Layout& layout = axes[1] == 't' ? query_layout_ : key_layout_;
  const Shape shape = layout.to_batch_major(found->shape);
  require(shape[1] == size_of(axes[1]) && shape[2] == size_of(axes[2]) && shape[3] == size_of(axes[3]), name,
          "has the wrong shape");
  return view_of(*found, shape, layout);
}

Sequence Call::view_of(const Argument& argument, const Shape& shape, const Layout& layout) const {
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

PerScore Call::per_score(const char* name, bool is_mask) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(is_mask ? found->dtype == DType::kBool : is_float(found->dtype), name, "has the wrong dtype");
  require_rank(*found, 4);
  const auto shape = found->shape;
  for (int axis = 1; axis < 4; ++axis) {
    require(shape[axis] == 1 || shape[axis] == size_of("bnts"[axis]), name, "has the wrong shape");
  }
  return {found->data, found->dtype, examples_of(name, shape[0]), shape[1], shape[2], shape[3]};
}

Table Call::table(const char* name) const {
  const Argument* found = find(name);
  if (!found) return {};
  const auto shape = found->shape;
  require(shape.size() >= 3 && (shape[0] == 1 || shape[0] == batch) && (shape[1] == 1 || shape[1] == heads), name,
          "has the wrong shape");
  const Index entries = std::accumulate(shape.begin() + 2, shape.end(), Index{1}, std::multiplies());
  require(entries > 0, name, "has the wrong shape");
  const auto* firsts = is_ragged ? array<std::int32_t>((std::string(name) + "_firsts").c_str(), "b") : nullptr;
  return {found->data, found->dtype, shape[0], shape[1], entries, firsts};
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

Index Call::size_of(char axis) const {
  const Index sizes[] = {batch, queries, keys, heads, key_heads, query.width, value.width, query.examples.count};
  return sizes[std::string_view("btsnkdvq").find(axis)];
}

std::byte* Call::data(const char* name, std::string_view axes, DType dtype) const {
  const Argument* found = find(name);
  if (!found) return nullptr;
  require(found->dtype == dtype, name, "has the wrong dtype");
  const auto fits = [&](char axis, Index size) { return size == size_of(axis); };
  require(std::equal(axes.begin(), axes.end(), found->shape.begin(), found->shape.end(), fits), name,
          "has the wrong shape");
  return found->data;
}

Examples Call::examples_of(const char* name, Index count) const {
  const auto* of_call = array<std::int32_t>((std::string(name) + "_examples").c_str(), "b");
  require(of_call || count == batch, name, "has the wrong shape");
  return {count, of_call};
}

}  // namespace jax_attn::cpu
