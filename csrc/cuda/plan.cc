#include "cuda/plan.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

namespace jax_attn::cuda {
namespace {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const int64_t>;

constexpr int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr uintptr_t kBufferAlignment = 16;  // What XLA promises, and what vector loads and TMA need.

[[noreturn]] void throw_invalid_plan(const std::string& reason) {
  throw std::invalid_argument("invalid launch plan: " + reason);
}

template <typename T>
T value_or_throw(ffi::ErrorOr<T> decoded, std::string_view name) {
  if (decoded.has_error()) throw_invalid_plan(std::string(name) + ": " + decoded.error().message());
  return *decoded;
}

template <typename T>
T get(ffi::Dictionary attributes, std::string_view name) {
  return value_or_throw(attributes.get<T>(name), name);
}

int64_t check_range(int64_t value, int64_t min, int64_t max, std::string_view name) {
  if (value < min || value > max) {
    throw_invalid_plan(std::string(name) + " is " + std::to_string(value) + ", but must be from " +
                       std::to_string(min) + " to " + std::to_string(max));
  }
  return value;
}

int64_t get_in_range(ffi::Dictionary attributes, std::string_view name, int64_t min, int64_t max) {
  return check_range(get<int64_t>(attributes, name), min, max, name);
}

Integers get_integers(ffi::Dictionary attributes, std::string_view name, size_t count) {
  Integers values = get<Integers>(attributes, name);
  if (values.size() != count) {
    throw_invalid_plan(std::string(name) + " has " + std::to_string(values.size()) + " items, not " +
                       std::to_string(count));
  }
  return values;
}

// Reads each item of a list, which is a dictionary whose keys are "0", "1" and so on.
auto read_list(ffi::Dictionary attributes, std::string_view name, auto read_item) {
  auto list = get<ffi::Dictionary>(attributes, name);
  std::vector<decltype(read_item(list))> items;
  items.reserve(list.size());
  for (size_t i = 0; i < list.size(); ++i) items.push_back(read_item(get<ffi::Dictionary>(list, std::to_string(i))));
  return items;
}

std::vector<Buffer> read_buffers(ffi::Dictionary attributes, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  Integers planned_bytes = get_integers(attributes, "buffer_bytes", inputs.size() + outputs.size());
  std::vector<Buffer> buffers(planned_bytes.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    ffi::AnyBuffer given = i < inputs.size()
                               ? value_or_throw(inputs.get<ffi::AnyBuffer>(i), "an input")
                               : *value_or_throw(outputs.get<ffi::AnyBuffer>(i - inputs.size()), "an output");
    const Buffer& buffer = buffers[i] = {given.untyped_data(), given.size_bytes()};
    if (static_cast<int64_t>(buffer.bytes) != planned_bytes[i]) {
      throw_invalid_plan("buffer " + std::to_string(i) + " has " + std::to_string(buffer.bytes) + " bytes, not " +
                         std::to_string(planned_bytes[i]));
    }
    if (buffer.bytes > 0 && reinterpret_cast<uintptr_t>(buffer.data) % kBufferAlignment != 0) {
      throw_invalid_plan("buffer " + std::to_string(i) + " is not aligned to " + std::to_string(kBufferAlignment) +
                         " bytes");
    }
  }
  return buffers;
}

void* address_of(const std::vector<Buffer>& buffers, int64_t number) {
  return buffers[check_range(number, 0, std::ssize(buffers) - 1, "a buffer's number")].data;
}

size_t slot_offset(int64_t offset, int64_t slot_bytes, std::string_view parameters) {
  return check_range(offset, 0, std::ssize(parameters) - slot_bytes, "an offset into the parameters");
}

Kernel read_kernel(ffi::Dictionary launch) {
  Kernel kernel{
      .name = get<std::string_view>(launch, "name"),
      .digest = get<std::string_view>(launch, "digest"),
      .cubin = get<std::string_view>(launch, "cubin"),
      .cuda_major = get<int64_t>(launch, "cuda_major"),
      .shared_bytes = static_cast<int>(get_in_range(launch, "shared_bytes", 0, kMaxInt)),
  };
  // The driver would take anything else for PTX, and read on until it met a zero byte.
  if (!kernel.cubin.starts_with("\177ELF")) throw_invalid_plan("the cubin is not an ELF file");
  return kernel;
}

// The driver checks the values themselves when it encodes them.
TensorMapSlot read_tensor_map(ffi::Dictionary map, std::string_view parameters, const std::vector<Buffer>& buffers) {
  Integers dims = get<Integers>(map, "dims");
  TensorMapSlot slot{};
  slot.offset = slot_offset(get<int64_t>(map, "offset"), sizeof(TensorMap), parameters);
  slot.address = address_of(buffers, get<int64_t>(map, "buffer"));
  slot.data_type = static_cast<TensorMapDataType>(get_in_range(map, "data_type", 0, kMaxInt));
  slot.swizzle = static_cast<TensorMapSwizzle>(get_in_range(map, "swizzle", 0, kMaxInt));
  slot.rank = check_range(dims.size(), 1, kMaxTensorMapRank, "a tensor map's rank");
  std::ranges::copy(dims, slot.dims.begin());
  std::ranges::copy(get_integers(map, "strides", slot.rank - 1), slot.strides.begin());
  std::ranges::copy(get_integers(map, "box", slot.rank), slot.box.begin());
  return slot;
}

Launch read_launch(ffi::Dictionary attributes, const std::vector<Buffer>& buffers) {
  Launch launch{};
  launch.kernel = read_kernel(attributes);
  launch.blocks = get_in_range(attributes, "blocks", 1, kMaxInt);
  launch.threads = get_in_range(attributes, "threads", 1, 1024);
  launch.parameters = get<std::string_view>(attributes, "parameters");
  check_range(launch.parameters.size(), 1, kMaxParameterBytes, "the parameters' size");

  Integers offsets = get<Integers>(attributes, "pointer_offsets");
  Integers numbers = get_integers(attributes, "pointer_buffers", offsets.size());
  launch.pointers.reserve(offsets.size());
  for (size_t i = 0; i < offsets.size(); ++i) {
    launch.pointers.push_back(
        {slot_offset(offsets[i], sizeof(void*), launch.parameters), address_of(buffers, numbers[i])});
  }
  launch.tensor_maps = read_list(attributes, "tensor_maps",
                                 [&](ffi::Dictionary map) { return read_tensor_map(map, launch.parameters, buffers); });
  return launch;
}

}  // namespace

std::vector<Kernel> read_kernels(ffi::Dictionary attributes) { return read_list(attributes, "launches", read_kernel); }

Plan read_plan(ffi::Dictionary attributes, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  const std::vector<Buffer> buffers = read_buffers(attributes, inputs, outputs);
  Plan plan;
  for (int64_t number : get<Integers>(attributes, "zeroed")) {
    const Buffer& output =
        buffers[check_range(number, inputs.size(), std::ssize(buffers) - 1, "a zeroed output's number")];
    if (output.bytes > 0) plan.zeroed.push_back(output);
  }
  plan.launches = read_list(attributes, "launches", [&](ffi::Dictionary item) { return read_launch(item, buffers); });
  if (plan.launches.empty()) throw_invalid_plan("it has no launches");
  return plan;
}

}  // namespace jax_attn::cuda
