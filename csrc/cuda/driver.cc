#include "cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jax_attn::cuda {
namespace {

constexpr int kOldestCuda = 12;  // The first with tensor maps.

}  // namespace

Driver::Driver(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw std::runtime_error(std::string("the NVIDIA driver could not be opened (") + dlerror() +
                             "). Install it and check it with `nvidia-smi`; start a container with `--gpus all`.");
  }
  auto find = [&](auto& symbol) {
    symbol.address = reinterpret_cast<decltype(symbol.address)>(dlsym(library, symbol.name));
    if (symbol.address == nullptr) {
      throw std::runtime_error(path + " has no " + symbol.name + ". Update the NVIDIA driver.");
    }
  };
  find(get_error_name);
  find(get_error_string);
  find(get_version);
  call(get_version, &version_);
  require_cuda(kOldestCuda);
  find(get_current_context);
  find(load_module);
  find(get_function);
  find(set_function_attribute);
  find(set_memory);
  find(encode_tensor_map);
  find(launch_kernel);
}

void Driver::require_cuda(int64_t major) const {
  const int supported = version_ / 1000;
  if (supported >= major) return;
  std::string message = "the NVIDIA driver supports CUDA " + std::to_string(supported) + "." +
                        std::to_string(version_ % 1000 / 10) + ", but the kernels need CUDA " + std::to_string(major) +
                        ". Update the driver (`nvidia-smi` shows its CUDA version)";
  if (supported == kOldestCuda) {
    message += ", or compile with CUDA 12's NVRTC: `pip install --upgrade nvidia-cuda-nvrtc-cu12`";
  }
  throw std::runtime_error(message + ".");
}

void Driver::fail(const char* function, Result result) const {
  auto text = [&](const auto& symbol, std::string otherwise) {
    const char* found = nullptr;
    return symbol.address(result, &found) == Result::kSuccess && found != nullptr ? std::string(found) : otherwise;
  };
  std::string message = std::string(function) + " failed with " +
                        text(get_error_name, "error " + std::to_string(static_cast<int>(result))) + " (" +
                        text(get_error_string, "unknown to the driver") + ").";
  if (result == Result::kNoBinaryForGpu) {
    message += " The program was lowered for another GPU architecture: lower it again for this one.";
  }
  throw std::runtime_error(message);
}

}  // namespace jax_attn::cuda
