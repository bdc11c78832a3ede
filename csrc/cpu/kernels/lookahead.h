// Fetches rows into the cache before they are needed. One head's rows lie too far apart for the processor to foresee,
// and a burst of requests would stall it, so the matrix products issue a few between their blocks.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kLine = 64;  // Bytes.

// Into the L2 cache. The address need not be valid, so it is not formed as a pointer.
ALWAYS_INLINE void prefetch(const void* base, Index bytes_on) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_on), 0, 2);
}

class Lookahead {
 public:
  // `pace` is how many cache lines to fetch for each vector that a product computes.
  explicit Lookahead(Index pace = 1) : pace_(pace) {}

  // The latest hint is served first. One is dropped if too many are waiting.
  void expect(const Sequence& sequence, Index example, Index head, Range positions) {
    if (!sequence.data || positions.empty() || waiting_ == std::ssize(stack_)) return;
    const Rows rows = sequence.from(example, head, positions.begin);
    stack_[waiting_++] = {rows.data, rows.stride, rows.width * bytes_of(rows.dtype), positions.size()};
  }

  ALWAYS_INLINE void fetch(Index vectors) {
    for (Index bytes = vectors * pace_ * kLine; bytes > 0 && waiting_ > 0;) {
      Pending& top = stack_[waiting_ - 1];
      for (Index byte = 0; byte < top.bytes; byte += kLine) prefetch(top.row, byte);
      bytes -= std::max(top.bytes, kLine);
      if (--top.count == 0) {
        --waiting_;
      } else {
        top.row += top.stride;
      }
    }
  }

 private:
  struct Pending {
    const std::byte* row;
    Index stride, bytes, count;
  };
  const Index pace_;
  Pending stack_[8];
  Index waiting_ = 0;
};

}  // namespace
}  // namespace jax_attn::cpu
