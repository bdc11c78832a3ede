// Executes launch plans: the two stages of one XLA FFI handler, over one driver library.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "cuda/driver.h"
#include "cuda/plan.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::cuda {

// Any number of threads may use one launcher at once.
class Launcher {
 public:
  // The driver is opened by the first plan, so a launcher can be made where there is none.
  explicit Launcher(std::string driver_path);

  // Loads a plan's kernels. XLA runs this stage for a whole program before it enqueues any of it. Loading later could
  // deadlock: it waits for the GPU, which may be in a collective with another GPU whose thread is loading too.
  XLA_FFI_Error* prepare(XLA_FFI_CallFrame* frame) { return prepare_->Call(frame); }

  // Enqueues a plan on XLA's stream and does nothing else, so that XLA can capture it into a CUDA graph.
  XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) { return execute_->Call(frame); }

 private:
  // One kernel in one context. Modules stay loaded, for CUDA graphs may refer to them long after the call.
  struct LoadedKernel {
    std::mutex mutex;
    Module module = nullptr;
    Function function = nullptr;
    int shared_limit = 0;
  };

  void load_kernels(xla::ffi::Dictionary attributes);
  void enqueue(const Plan& plan, Stream stream);
  void enqueue(const Launch& launch, Function function, Stream stream);
  Function load(const Kernel& kernel, Context context);
  Context current_context();

  const std::string driver_path_;
  const std::unique_ptr<xla::ffi::Ffi> prepare_, execute_;

  std::mutex mutex_;  // Guards `driver_` and the structure of `loaded_`, whose values have their own mutexes.
  std::optional<const Driver> driver_;
  std::map<Context, std::map<std::string, LoadedKernel, std::less<>>> loaded_;  // By context, then by digest.
};

}  // namespace jax_attn::cuda
