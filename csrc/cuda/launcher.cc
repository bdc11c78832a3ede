#include "cuda/launcher.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace jax_attn::cuda {
namespace {

namespace ffi = xla::ffi;

// Turns any exception into an error, since none may cross into XLA.
ffi::Error catch_exceptions(auto work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_attn: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_attn: ") + error.what());
  } catch (...) {
    return ffi::Error::Internal("jax_attn: unknown exception");
  }
}

// Adds the kernel's name to a failure of the driver.
auto with_kernel_name(const Kernel& kernel, auto work) {
  try {
    return work();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(kernel.name) + ": " + error.what());
  }
}

}  // namespace

Launcher::Launcher(std::string driver_path)
    : driver_path_(std::move(driver_path)),
      prepare_(ffi::Ffi::BindPrepare().Attrs().To(
          [this](ffi::Dictionary attributes) { return catch_exceptions([&] { load_kernels(attributes); }); },
          {ffi::Traits::kCmdBufferCompatible})),
      execute_(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().RemainingRets().Attrs().To(
          [this](Stream stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Dictionary attributes) {
            return catch_exceptions([&] { enqueue(read_plan(attributes, inputs, outputs), stream); });
          },
          {ffi::Traits::kCmdBufferCompatible})) {}

void Launcher::load_kernels(ffi::Dictionary attributes) {
  // XLA makes the device's context current for this stage, but does not promise to. Without one, `execute` loads the
  // kernels.
  Context context = current_context();
  if (context == nullptr) return;
  for (const Kernel& kernel : read_kernels(attributes)) with_kernel_name(kernel, [&] { load(kernel, context); });
}

void Launcher::enqueue(const Plan& plan, Stream stream) {
  Context context = current_context();
  if (context == nullptr) throw std::runtime_error("XLA has made no CUDA context current");
  for (const Buffer& buffer : plan.zeroed) {
    driver_->call(driver_->set_memory, reinterpret_cast<DevicePointer>(buffer.data), 0, buffer.bytes, stream);
  }
  for (const Launch& launch : plan.launches) {
    with_kernel_name(launch.kernel, [&] { enqueue(launch, load(launch.kernel, context), stream); });
  }
}

void Launcher::enqueue(const Launch& launch, Function function, Stream stream) {
  // The driver copies the parameters before cuLaunchKernel returns, under graph capture too.
  alignas(TensorMap) std::byte parameters[kMaxParameterBytes];
  std::memcpy(parameters, launch.parameters.data(), launch.parameters.size());
  for (const PointerSlot& slot : launch.pointers) std::memcpy(parameters + slot.offset, &slot.address, sizeof(void*));
  for (const TensorMapSlot& slot : launch.tensor_maps) {
    static constexpr uint32_t kEveryElement[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
    TensorMap map{};
    driver_->call(driver_->encode_tensor_map, &map, slot.data_type, slot.rank, slot.address, slot.dims.data(),
                  slot.strides.data(), slot.box.data(), kEveryElement, TensorMapInterleave::kNone, slot.swizzle,
                  TensorMapL2Promotion::k128Bytes, TensorMapFill::kZeros);
    std::memcpy(parameters + slot.offset, &map, sizeof(map));
  }
  void* arguments[] = {parameters};
  driver_->call(driver_->launch_kernel, function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.kernel.shared_bytes,
                stream, arguments, nullptr);
}

Function Launcher::load(const Kernel& kernel, Context context) {
  std::unique_lock map_lock(mutex_);
  auto& by_digest = loaded_[context];
  auto found = by_digest.find(kernel.digest);
  LoadedKernel& loaded = found != by_digest.end() ? found->second : by_digest[std::string(kernel.digest)];
  // Loading can wait for this GPU, which can wait for another, so it must not block that other GPU's thread.
  map_lock.unlock();

  std::lock_guard lock(loaded.mutex);
  if (loaded.module == nullptr) {
    driver_->require_cuda(kernel.cuda_major);
    Module module = nullptr;
    driver_->call(driver_->load_module, &module, kernel.cubin.data());
    loaded.module = module;
  }
  if (loaded.function == nullptr) {
    Function function = nullptr;
    driver_->call(driver_->get_function, &function, loaded.module, std::string(kernel.name).c_str());
    loaded.function = function;
  }
  // More than 48 KB needs this opt-in. The limit only rises, for another plan may be about to use it.
  if (kernel.shared_bytes > loaded.shared_limit) {
    driver_->call(driver_->set_function_attribute, loaded.function, FunctionAttribute::kMaxDynamicSharedBytes,
                  kernel.shared_bytes);
    loaded.shared_limit = kernel.shared_bytes;
  }
  return loaded.function;
}

// Each stage starts here, so this is where the driver is opened.
Context Launcher::current_context() {
  if (std::lock_guard lock(mutex_); !driver_) driver_.emplace(driver_path_);
  Context context = nullptr;
  driver_->call(driver_->get_current_context, &context);
  return context;
}

}  // namespace jax_attn::cuda
