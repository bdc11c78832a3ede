#include "cpu/scatter.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "cpu/workers.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::cpu {
namespace {

namespace ffi = xla::ffi;

constexpr double kCostPerByte = 4;  // Roughly how many multiply-adds take as long as copying a byte.
constexpr Index kStripeBytes = 32 * 1024;

bool fit_together(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& tokens, ffi::Span<const int64_t> indices) {
  const auto shape = buffer.dimensions(), of_tokens = tokens.dimensions();
  const auto leading = static_cast<std::size_t>(indices[1]);
  return tokens.element_type() == buffer.element_type() && leading <= shape.size() && of_tokens.size() > 0 &&
         of_tokens[0] == indices[0] &&
         std::equal(shape.begin() + leading, shape.end(), of_tokens.begin() + 1, of_tokens.end());
}

// Returns the number of the buffer's row at these indices, or -1 if one is out of range.
Index row_at(const int32_t* indices, Index axes, ffi::Span<const int64_t> shape) {
  Index row = 0;
  for (Index axis = 0; axis < axes; ++axis) {
    if (indices[axis] < 0 || indices[axis] >= shape[axis]) return -1;
    row = row * shape[axis] + indices[axis];
  }
  return row;
}

ffi::Error scatter(ffi::ThreadPool pool, ffi::AnyBuffer buffer, ffi::AnyBuffer tokens, ffi::BufferR2<ffi::S32> indices,
                   ffi::BufferR1<ffi::PRED> is_nan, ffi::Result<ffi::AnyBuffer> result) {
  if (result->untyped_data() != buffer.untyped_data() || !fit_together(buffer, tokens, indices.dimensions()) ||
      is_nan.dimensions()[0] != indices.dimensions()[0]) {
    return ffi::Error::InvalidArgument("jax_attn's CPU scatter needs tokens that fit the buffer, which is its result");
  }
  if (tokens.size_bytes() == 0) return ffi::Error::Success();
  const Index count = indices.dimensions()[0], axes = indices.dimensions()[1], row_bytes = tokens.size_bytes() / count;
  const auto* const from = static_cast<const std::byte*>(tokens.untyped_data());
  auto* const to = static_cast<std::byte*>(result->untyped_data());

  // The threads take the buffer's stripes in turn, so that all the tokens for one row are written in order.
  const Workers workers(pool.num_threads(), [&](std::function<void()> task) { pool.Schedule(std::move(task)); });
  const double cost = kCostPerByte * tokens.size_bytes();
  const Index threads = workers.threads_for(cost);
  try {
    workers.run(threads, cost, [&](Index thread, Scratch&) {
      for (Index token = 0; token < count; ++token) {
        const Index offset = row_bytes * row_at(indices.typed_data() + token * axes, axes, buffer.dimensions());
        if (offset < 0 || offset / kStripeBytes % threads != thread) continue;
        if (is_nan.typed_data()[token]) {
          std::memset(to + offset, 0xff, row_bytes);  // That is a NaN in every type of float that a cache can have.
        } else {
          std::memcpy(to + offset, from + token * row_bytes, row_bytes);
        }
      }
    });
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jax_attn's CPU scatter: out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_Error* scatter_handler(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<ffi::AnyBuffer>()
                                   .Arg<ffi::AnyBuffer>()
                                   .Arg<ffi::BufferR2<ffi::S32>>()
                                   .Arg<ffi::BufferR1<ffi::PRED>>()
                                   .Ret<ffi::AnyBuffer>()
                                   .To(scatter)
                                   .release();
  return handler->Call(frame);
}

}  // namespace jax_attn::cpu
