// A launch plan, as jax_attn/_backends/cuda/plan.py writes it into a custom call's attributes.
//
// The readers check all that the launcher relies on, and throw std::invalid_argument. What they return points into the
// call frame, so it lasts as long as the handler's call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "cuda/driver.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::cuda {

inline constexpr size_t kMaxParameterBytes = 32764;  // More than 4,096 needs a driver for CUDA 12.1 or newer.
inline constexpr size_t kMaxTensorMapRank = 5;

struct Buffer {
  void* data;
  size_t bytes;
};

// A compiled kernel, with all that is needed to load it.
struct Kernel {
  std::string_view name;
  std::string_view digest;  // A hash of the name and the cubin, by which loaded kernels are looked up.
  std::string_view cubin;
  int64_t cuda_major;
  int shared_bytes;
};

// Fields of a kernel's parameters that the launcher fills in at each launch, since they depend on a buffer's address.
struct PointerSlot {
  size_t offset;
  void* address;
};
struct TensorMapSlot {
  size_t offset;
  void* address;
  TensorMapDataType data_type;
  TensorMapSwizzle swizzle;
  uint32_t rank;
  std::array<uint64_t, kMaxTensorMapRank> dims, strides;
  std::array<uint32_t, kMaxTensorMapRank> box;
};

struct Launch {
  Kernel kernel;
  unsigned blocks, threads;
  std::string_view parameters;
  std::vector<PointerSlot> pointers;
  std::vector<TensorMapSlot> tensor_maps;
};

struct Plan {
  std::vector<Buffer> zeroed;
  std::vector<Launch> launches;
};

// The plan's kernels alone, for the prepare stage, which has no buffers.
std::vector<Kernel> read_kernels(xla::ffi::Dictionary attributes);

// The whole plan, bound to this call's buffers.
Plan read_plan(xla::ffi::Dictionary attributes, xla::ffi::RemainingArgs inputs, xla::ffi::RemainingRets outputs);

}  // namespace jax_attn::cuda
