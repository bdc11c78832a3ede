// Turns XLA's buffers into a `Call`, and runs a kernel on it.
#include "cpu/handlers.h"

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>

#include "cpu/variants.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::cpu {
namespace {

namespace ffi = xla::ffi;

std::atomic<Index> assumed_threads = 0;

template <typename T>
T value_of(ffi::ErrorOr<T> found, const char* name) {
  require(found.has_value(), name, "is missing, or of the wrong type. Another release may have exported this program");
  return *found;
}

DType dtype_of(ffi::DataType type) {
  constexpr std::pair<ffi::DataType, DType> kKnown[] = {
      {ffi::F32, DType::kFloat32}, {ffi::BF16, DType::kBFloat16}, {ffi::F16, DType::kFloat16},
      {ffi::PRED, DType::kBool},   {ffi::S32, DType::kInt32},     {ffi::U32, DType::kUInt32},
      {ffi::U8, DType::kUInt8},    {ffi::S8, DType::kInt8},       {ffi::F8E4M3FN, DType::kFloat8}};
  for (const auto& [xla_type, dtype] : kKnown) {
    if (type == xla_type) return dtype;
  }
  return DType::kOther;
}

// A large result is often memory that the allocator has only just taken from the system. Faulting it in by ordinary
// pages can add half to the time of a call, so this asks for huge pages, as NumPy does for its own arrays.
void prefer_huge_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  void* first = result.untyped_data();
  std::size_t bytes = result.size_bytes();
  if (std::align(kHugePage, kHugePage, first, bytes)) madvise(first, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
}

// Pairs each buffer and constant with its name. The attribute `names` lists the inputs, then the results, then the
// `constants`, separated by spaces.
std::vector<Argument> named_arguments(ffi::RemainingArgs inputs, ffi::RemainingRets results,
                                      ffi::Dictionary attributes) {
  std::string_view names = value_of(attributes.get<std::string_view>("names"), "names");
  const auto next_name = [&] {
    require(!names.empty(), "names", "is too short");
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    return name;
  };

  std::vector<Argument> arguments;
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    const std::span<const Index> shape(buffer.dimensions().begin(), buffer.dimensions().size());
    arguments.push_back(
        {next_name(), static_cast<std::byte*>(buffer.untyped_data()), dtype_of(buffer.element_type()), shape});
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) add(value_of(inputs.get<ffi::AnyBuffer>(i), "inputs"));
  for (std::size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = *value_of(results.get<ffi::AnyBuffer>(i), "results");
    prefer_huge_pages(result);
    add(result);
  }
  for (const double number : value_of(attributes.get<ffi::Span<const double>>("constants"), "constants")) {
    arguments.push_back({.name = next_name(), .constant = number});
  }
  require(names.empty(), "names", "is too long");
  return arguments;
}

const Variant& variant_for(const Call& call) {
  return choose_variant({call.fits_bfloat16(), call.is_tiny(), call.is_batch_invariant}, call.constant("variant", -1));
}

// A ragged batch may run two kernels: the forward kernel for its long examples, and the decode kernel for its short
// ones.
void forward(const Call& call, const Workers& workers) {
  const Variant& variant = variant_for(call);
  if (call.is_tiny() || call.is_sparse()) return variant.forward(call, workers);
  if (!call.is_short()) variant.forward(call, workers);
  if (call.is_short() || call.is_ragged) variant.decode(call, workers);
}

template <Pass Variant::* kPass>
void derivative_pass(const Call& call, const Workers& workers) {
  require(!call.reads_kv_cache, "is_stored", "is for the forward pass alone");
  (variant_for(call).*kPass)(call, workers);
}

// Without a ReLU, a group's queries are summed before the product, and that sum does not fit bfloat16.
void ranking(const Call& call, const Workers& workers) {
  const bool fits_bfloat16 = call.fits_bfloat16() && (call.constant("relu", 0) || call.group_size() == 1);
  choose_variant({fits_bfloat16, false, false}, -1).ranking(call, workers);
}

void ranking_derivative(const Call& call, const Workers& workers) {
  choose_variant({false, false, false}, -1).ranking_derivative(call, workers);
}

template <Pass kPass>
ffi::Error run_and_catch(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                         ffi::Dictionary attributes) {
  const auto failure = [](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jax_attn's CPU kernel: ") + what);
  };
  try {
    const Call call(named_arguments(inputs, outputs, attributes));
    const Index assumed = assumed_threads;
    const Workers workers(assumed > 0 ? assumed : pool.num_threads(),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); });
    kPass(call, workers);
    call.require_all_read();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  }
}

template <Pass kPass>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(run_and_catch<kPass>)
                                   .release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Error* forward_handler(XLA_FFI_CallFrame* frame) { return handle<forward>(frame); }
XLA_FFI_Error* tangent_handler(XLA_FFI_CallFrame* frame) { return handle<derivative_pass<&Variant::tangent>>(frame); }
XLA_FFI_Error* backward_handler(XLA_FFI_CallFrame* frame) { return handle<derivative_pass<&Variant::backward>>(frame); }
XLA_FFI_Error* ranking_handler(XLA_FFI_CallFrame* frame) { return handle<ranking>(frame); }
XLA_FFI_Error* ranking_derivative_handler(XLA_FFI_CallFrame* frame) { return handle<ranking_derivative>(frame); }

void assume_threads(Index threads) { assumed_threads = threads; }

}  // namespace jax_attn::cpu
