// Skinny GEMMs, for a handful of query rows. Packing the keys and values would cost more than multiplying by them, so
// they are read in place from a `RowStream`. Each key head of the stream has its own `rows` consecutive query rows.
// This file says when they are used, and skinny_qk.h and skinny_pv.h compute them.
//
// int8 keys are converted to floats too, which is exact. Integer products would need rounded queries, which would put
// the log-sum-exp outside its error bound.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/row_stream.h"

namespace jax_attn::cpu {
namespace {

// The skinny GEMMs may read this many rows after the last query or row of weights. Those reach no result.
constexpr Index kSpareRows = 3;

// The keys in each step of the streams for `skinny_qk` and `skinny_pv`. That for `ordered_qk` has kLanes. Memory serves
// four runs best. Long steps take fewer instructions for each key, which matters more for 8-bit numbers.
constexpr int kShortStep = 4, kLongStep = kLanes == 16 ? 8 : kShortStep;
constexpr int skinny_keys(Index element_bytes) { return element_bytes == 1 ? kLongStep : kShortStep; }

// Whether so few rows read each key head that a call waits for memory. The limit grows with the head dim, since each
// dot product of `skinny_qk` ends in a sum across the lanes that costs as much as a few vectors of multiply-adds.
bool has_few_rows(const Call& call, Index queries) {
  return queries * call.group_size() <= std::clamp<Index>(call.query.width / 8, 4, Call::kShortQuery);
}

// Whether Q K^T uses `skinny_qk`, which sums in a different order than `gemm`. The backward pass must reproduce the
// forward pass's scores exactly, so both passes ask here.
bool uses_skinny_qk(const Call& call, Index queries) {
  return !call.is_tiny() && !call.is_batch_invariant && has_few_rows(call, queries);
}

}  // namespace
}  // namespace jax_attn::cpu
