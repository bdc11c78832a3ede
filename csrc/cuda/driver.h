// The part of the CUDA driver API that the launcher uses. It is declared here and opened at run time, so that building
// needs no toolkit and importing needs no GPU. tests/backends/cuda/runtime checks every declaration against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// The driver's opaque handles, with the struct names that cuda.h gives them.
struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;

namespace jax_attn::cuda {

using Context = CUctx_st*;
using Module = CUmod_st*;
using Function = CUfunc_st*;
using Stream = CUstream_st*;
using DevicePointer = unsigned long long;

enum class Result : int { kSuccess = 0, kNoBinaryForGpu = 209 };
enum class FunctionAttribute : int { kMaxDynamicSharedBytes = 8 };

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};
// These two need no enumerators: a plan holds the driver's numeric values.
enum class TensorMapDataType : int {};
enum class TensorMapSwizzle : int {};
enum class TensorMapInterleave : int { kNone = 0 };
enum class TensorMapL2Promotion : int { k128Bytes = 2 };
enum class TensorMapFill : int { kZeros = 0 };

// A driver function and the name that it is exported under.
template <typename... Arguments>
struct Symbol {
  const char* name;
  Result (*address)(Arguments...) = nullptr;
};

class Driver {
 public:
  // Throws std::runtime_error, with the remedy, if the library is missing or too old. It is never closed.
  explicit Driver(const std::string& path);

  // Throws, with the remedy, unless this driver can load cubins from that major release of CUDA.
  void require_cuda(int64_t major) const;

  // Calls a driver function. If it fails, throws std::runtime_error with the function's and the error's names.
  template <typename... Arguments>
  void call(const Symbol<Arguments...>& symbol, auto... arguments) const {
    if (Result result = symbol.address(arguments...); result != Result::kSuccess) fail(symbol.name, result);
  }

  Symbol<int*> get_version{"cuDriverGetVersion"};
  Symbol<Result, const char**> get_error_name{"cuGetErrorName"};
  Symbol<Result, const char**> get_error_string{"cuGetErrorString"};
  Symbol<Context*> get_current_context{"cuCtxGetCurrent"};
  Symbol<Module*, const void*> load_module{"cuModuleLoadData"};
  Symbol<Function*, Module, const char*> get_function{"cuModuleGetFunction"};
  Symbol<Function, FunctionAttribute, int> set_function_attribute{"cuFuncSetAttribute"};
  Symbol<DevicePointer, unsigned char, size_t, Stream> set_memory{"cuMemsetD8Async"};
  Symbol<TensorMap*, TensorMapDataType, uint32_t /*rank*/, void* /*address*/, const uint64_t* /*dims*/,
         const uint64_t* /*strides*/, const uint32_t* /*box*/, const uint32_t* /*element strides*/, TensorMapInterleave,
         TensorMapSwizzle, TensorMapL2Promotion, TensorMapFill>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
  Symbol<Function, unsigned, unsigned, unsigned /*grid*/, unsigned, unsigned, unsigned /*block*/,
         unsigned /*shared bytes*/, Stream, void** /*arguments*/, void** /*extra*/>
      launch_kernel{"cuLaunchKernel"};

 private:
  [[noreturn]] void fail(const char* function, Result result) const;

  int version_ = 0;  // 1000 * major + 10 * minor, of the newest CUDA that it supports.
};

}  // namespace jax_attn::cuda
