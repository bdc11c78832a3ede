// The XLA FFI handler that writes tokens into a KV cache. jax_attn/_kv_cache/scatter.py builds its calls.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_attn::cpu {

// Takes a buffer [*leading, *row], tokens [count, *row] of the same type, int32 indices [count, leading axes], and
// [count] flags for the tokens that are to be stored as NaN. The result must alias the buffer. A token with an index
// out of range is left out, and of two for one row the later wins.
XLA_FFI_Error* scatter_handler(XLA_FFI_CallFrame* frame);

}  // namespace jax_attn::cpu
