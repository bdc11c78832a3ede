// Turns XLA's buffers into a `Call`, trusting none of them, and runs a kernel on it.
#include "cpu/handlers.h"

#include <atomic>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "cpu/variants.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::cpu {
namespace {

namespace ffi = xla::ffi;

constexpr Index kLongestWindow = Index{1} << 40;  // Beyond any distance, and far from overflow.
constexpr Index kAny = -1;

std::atomic<Index> assumed_threads = 0;

void require(bool condition, const char* name, const char* complaint) {
  if (!condition) throw std::invalid_argument(std::string("`") + name + "` " + complaint);
}

template <typename T>
T value_of(ffi::ErrorOr<T> found, const char* name) {
  require(found.has_value(), name, "is missing, or of the wrong type");
  return *found;
}

// One buffer, and the checks that make views of it safe. An empty buffer stands for an unused option.
class Buffer {
 public:
  Buffer(ffi::AnyBuffer buffer, const char* name) : buffer_(buffer), name_(name) {}

  bool is_used() const { return buffer_.element_count() > 0; }

  Index size(std::size_t axis) const {
    require(axis < buffer_.dimensions().size(), name_, "has too few axes");
    return buffer_.dimensions()[axis];
  }

  DType float_dtype() const {
    if (buffer_.element_type() == ffi::BF16) return DType::kBFloat16;
    if (buffer_.element_type() == ffi::F16) return DType::kFloat16;
    require(buffer_.element_type() == ffi::F32, name_, "has the wrong dtype");
    return DType::kFloat32;
  }

  template <ffi::DataType kType>
  ffi::NativeType<kType>* array(std::initializer_list<Index> shape) const {
    require(buffer_.element_type() == kType, name_, "has the wrong dtype");
    return reinterpret_cast<ffi::NativeType<kType>*>(data(shape));
  }

  template <ffi::DataType kType>
  ffi::NativeType<kType>* optional(std::initializer_list<Index> shape) const {
    return is_used() ? array<kType>(shape) : nullptr;
  }

  Sequence sequence(bool time_major, DType dtype, Index batch, Index length, Index heads, Index width) const {
    require(float_dtype() == dtype, name_, "has the wrong dtype");
    std::byte* first = time_major ? data({length, batch, heads, width}) : data({batch, length, heads, width});
    const Index head = size(3) * bytes_of(dtype), inner = heads * head, outer = size(1) * inner;
    return {first, dtype, size(3), time_major ? inner : outer, time_major ? outer : inner, head};
  }

  PerScore per_score(const Call& call, bool is_mask) const {
    if (!is_used()) return {};
    require(!is_mask || buffer_.element_type() == ffi::PRED, name_, "has the wrong dtype");
    const auto or_one = [&](std::size_t axis, Index full) { return size(axis) == 1 ? 1 : full; };
    std::byte* first = data({kAny, or_one(1, call.heads), or_one(2, call.queries), or_one(3, call.keys)});
    return {first, is_mask ? DType::kBool : float_dtype(), size(0), size(1), size(2), size(3)};
  }

 private:
  std::byte* data(std::initializer_list<Index> shape) const {
    const auto actual = buffer_.dimensions();
    const auto fits = [](Index wanted, Index size) { return size > 0 && (wanted == kAny || wanted == size); };
    require(std::equal(shape.begin(), shape.end(), actual.begin(), actual.end(), fits), name_, "has the wrong shape");
    return static_cast<std::byte*>(buffer_.untyped_data());
  }

  ffi::AnyBuffer buffer_;
  const char* name_;
};

// Hands out a call's buffers in order, and its attributes by name.
class Frame {
 public:
  Frame(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, ffi::Dictionary attributes)
      : inputs_(inputs), outputs_(outputs), attributes_(attributes), time_major_(attribute<bool>("time_major")) {}

  bool time_major() const { return time_major_; }
  Buffer input(const char* name) { return {value_of(inputs_.get<ffi::AnyBuffer>(inputs_taken_++), name), name}; }
  Buffer output(const char* name) { return {*value_of(outputs_.get<ffi::AnyBuffer>(outputs_taken_++), name), name}; }

  template <typename T>
  T attribute(const char* name) const {
    return value_of(attributes_.get<T>(name), name);
  }

  Sequence per_query(const Buffer& buffer, const Call& call, DType dtype, Index width) const {
    return buffer.sequence(time_major_, dtype, call.batch, call.queries, call.heads, width);
  }

  Sequence per_key(const Buffer& buffer, const Call& call, Index width) const {
    return buffer.sequence(time_major_, call.query.dtype, call.batch, call.keys, call.key_heads, width);
  }

 private:
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  ffi::Dictionary attributes_;
  bool time_major_;
  std::size_t inputs_taken_ = 0, outputs_taken_ = 0;
};

// The fields of `Operands` in their order, then the examples that the bias and the mask serve.
void read_operands(Frame& frame, Call& call) {
  const Buffer query = frame.input("query"), key = frame.input("key");
  const Index B = call.batch = query.size(frame.time_major());
  const Index T = call.queries = query.size(!frame.time_major());
  const Index S = call.keys = key.size(!frame.time_major());
  const Index N = call.heads = query.size(2);
  call.key_heads = key.size(2);
  call.query = frame.per_query(query, call, query.float_dtype(), kAny);
  call.key = frame.per_key(key, call, call.query.width);
  call.value = frame.per_key(frame.input("value"), call, kAny);
  require(N % call.key_heads == 0, "key", "has heads that do not divide the query's");

  call.bias = frame.input("bias").per_score(call, false);
  call.mask = frame.input("mask").per_score(call, true);
  call.query_lengths = frame.input("query_lengths").optional<ffi::S32>({B});
  call.key_lengths = frame.input("key_lengths").optional<ffi::S32>({B});
  call.offsets = frame.input("offsets").optional<ffi::S32>({B});
  call.query_segments = frame.input("query_segments").optional<ffi::S32>({B, T});
  call.key_segments = frame.input("key_segments").optional<ffi::S32>({B, S});
  call.slopes = frame.input("slopes").optional<ffi::F32>({B, N});
  call.sinks = frame.input("sinks").optional<ffi::F32>({B, N});
  call.scales = frame.input("scale").optional<ffi::F32>({B, N});
  call.query_noise = frame.input("query_noise").optional<ffi::U32>({B, N, T});
  call.key_noise = frame.input("key_noise").optional<ffi::U32>({B, N, S});
  call.bias.example_of = frame.input("bias_examples").optional<ffi::S32>({B});
  call.mask.example_of = frame.input("mask_examples").optional<ffi::S32>({B});
  require(!call.query_segments == !call.key_segments, "key_segments", "must come with `query_segments`");
  require(!call.query_noise == !call.key_noise, "key_noise", "must come with `query_noise`");
  require(!call.bias || call.bias.example_of, "bias_examples", "must come with `bias`");
  require(!call.mask || call.mask.example_of, "mask_examples", "must come with `mask`");

  const auto side = [&](const char* name) {
    const Index length = frame.attribute<Index>(name);
    return length < 0 ? kLongestWindow : std::min(length, kLongestWindow);
  };
  call.left = side("left");
  call.right = side("right");
  call.scale = frame.attribute<float>("scale");
  call.soft_cap = frame.attribute<float>("soft_cap");
  call.drop_below = frame.attribute<std::uint32_t>("drop_below");
  call.keep_factor = frame.attribute<float>("keep_factor");
}

void forward(Frame& frame, const Workers& workers) {
  ForwardCall call{};
  read_operands(frame, call);
  call.output = frame.per_query(frame.output("output"), call, call.query.dtype, call.value.width);
  call.row_max = frame.output("row_max").array<ffi::F32>({call.batch, call.heads, call.queries});
  call.log_sum = frame.output("log_sum").array<ffi::F32>({call.batch, call.heads, call.queries});
  choose_variant(call.query.dtype, call.is_short()).forward(call, workers);
}

PerScore read_bias_gradient(const Buffer& buffer, const Call& call) {
  PerScore d_bias = buffer.per_score(call, false);
  if (!d_bias) return d_bias;
  require(static_cast<bool>(call.bias), "d_bias", "must come with `bias`");
  if (call.bias.queries > 1) {
    buffer.array<ffi::F32>({call.bias.examples, call.bias.heads, call.queries, call.keys});
    d_bias.example_of = call.bias.example_of;
  } else {
    buffer.array<ffi::F32>({call.batch, call.heads, 1, call.keys});
  }
  return d_bias;
}

void backward(Frame& frame, const Workers& workers) {
  BackwardCall call{};
  read_operands(frame, call);
  const Index B = call.batch, T = call.queries, N = call.heads, D = call.query.width;
  call.d_output = frame.per_query(frame.input("d_output"), call, call.query.dtype, call.value.width);
  if (const Buffer output = frame.input("output"); output.is_used()) {
    call.output = frame.per_query(output, call, call.query.dtype, call.value.width);
  }
  call.row_max = frame.input("row_max").array<ffi::F32>({B, N, T});
  call.log_sum = frame.input("log_sum").array<ffi::F32>({B, N, T});
  call.d_log_sum_exp = frame.input("d_log_sum_exp").optional<ffi::F32>({B, N, T});

  call.d_query = frame.per_query(frame.output("d_query"), call, call.scales ? DType::kFloat32 : call.query.dtype, D);
  call.d_key = frame.per_key(frame.output("d_key"), call, D);
  call.d_value = frame.per_key(frame.output("d_value"), call, call.value.width);
  call.d_bias = read_bias_gradient(frame.output("d_bias"), call);
  call.d_query_sums = call.d_query;
  if (call.d_query.dtype != DType::kFloat32) {
    auto* sums = reinterpret_cast<std::byte*>(frame.output("workspace").array<ffi::F32>({B, N, T, D}));
    const Index row = D * bytes_of(DType::kFloat32);
    call.d_query_sums = {sums, DType::kFloat32, D, N * T * row, row, T * row};
  }
  choose_variant(call.query.dtype, call.is_short()).backward(call, workers);
}

template <void (*kPass)(Frame&, const Workers&)>
ffi::Error guarded(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                   ffi::Dictionary attributes) {
  const auto failure = [](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jax_attn's CPU kernel: ") + what);
  };
  try {
    Frame frame(inputs, outputs, attributes);
    const Index assumed = assumed_threads;
    kPass(frame, Workers(assumed > 0 ? assumed : pool.num_threads(),
                         [&](std::function<void()> task) { pool.Schedule(std::move(task)); }));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  }
}

template <void (*kPass)(Frame&, const Workers&)>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(guarded<kPass>).release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Error* forward_handler(XLA_FFI_CallFrame* frame) { return handle<forward>(frame); }
XLA_FFI_Error* backward_handler(XLA_FFI_CallFrame* frame) { return handle<backward>(frame); }

void assume_threads(Index threads) { assumed_threads = threads; }

}  // namespace jax_attn::cpu
