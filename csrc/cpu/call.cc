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

void require_rank_4(const Argument& argument) {
  const auto& shape = argument.shape;
  require(shape.size() == 4 && *std::min_element(shape.begin(), shape.end()) > 0, argument.name, "has the wrong shape");
}

}  // namespace

void require(bool condition, std::string_view name, const char* complaint) {
  if (!condition) throw std::invalid_argument("`" + std::string(name) + "` " + complaint);
}

Call::Call(std::vector<Argument> arguments) : arguments_(std::move(arguments)), time_major_(number("time_major", 0)) {
  for (const char* name : {"query", "key", "value"}) {
    require_present(name);
    require_rank_4(*find(name));
    require(is_float(find(name)->dtype) && find(name)->dtype == find("query")->dtype, name, "has the wrong dtype");
  }
  const auto query_shape = find("query")->shape, key_shape = find("key")->shape;
  batch = query_shape[time_major_], queries = query_shape[!time_major_], heads = query_shape[2];
  keys = key_shape[!time_major_], key_heads = key_shape[2];
  require(heads % key_heads == 0, "key", "has heads that do not divide the query's");

  query.dtype = find("query")->dtype, query.width = query_shape[3], value.width = find("value")->shape[3];
  query = sequence("query", "btnd");
  key = sequence("key", "bskd");
  value = sequence("value", "bskv");
  resident_bytes = Index(std::fmin(std::fmax(number("resident_bytes", kResidentBytes), 0), 1 << 30));
  find("ballast");  // It is there for XLA's sake.
}

double Call::number(const char* name, double otherwise) const {
  const Argument* found = find(name);
  return found ? found->number : otherwise;
}

Sequence Call::sequence(const char* name, std::string_view axes) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(found->dtype == query.dtype || found->dtype == DType::kFloat32, name, "has the wrong dtype");
  require_rank_4(*found);
  const auto shape = found->shape;
  require(shape[!time_major_] == size_of(axes[1]) && shape[2] == size_of(axes[2]) && shape[3] == size_of(axes[3]), name,
          "has the wrong shape");
  const Index head = shape[3] * bytes_of(found->dtype), inner = shape[2] * head, outer = shape[1] * inner;
  return {.data = found->data,
          .dtype = found->dtype,
          .width = shape[3],
          .example_stride = time_major_ ? inner : outer,
          .position_stride = time_major_ ? outer : inner,
          .head_stride = head,
          .examples = examples_of(name, shape[time_major_])};
}

PerScore Call::per_score(const char* name, bool is_mask) const {
  const Argument* found = find(name);
  if (!found) return {};
  require(is_mask ? found->dtype == DType::kBool : is_float(found->dtype), name, "has the wrong dtype");
  require_rank_4(*found);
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
  return {found->data, found->dtype, shape[0], shape[1], entries};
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
  const Index sizes[] = {batch, queries, keys, heads, key_heads, query.width, value.width};
  return sizes[std::string_view("btsnkdv").find(axis)];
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
