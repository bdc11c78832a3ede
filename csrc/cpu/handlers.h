// The XLA FFI handlers. jax_attn/_backends/cpu builds their calls.
#pragma once

#include "cpu/call.h"
#include "xla/ffi/api/c_api.h"

namespace jax_attn::cpu {

XLA_FFI_Error* forward_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* tangent_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* backward_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* ranking_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* ranking_derivative_handler(XLA_FFI_CallFrame* frame);

// For tests: makes the whole process divide its work as if XLA's pool had this many threads. 0 undoes that.
void assume_threads(Index threads);

}  // namespace jax_attn::cpu
