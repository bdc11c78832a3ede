// Software prefetching. One head's rows are too far apart for the hardware prefetcher, and a burst of prefetches would
// stall the core, so the GEMMs issue a few between their register blocks.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kCacheLineBytes = 64;

enum class Cache { kL2 = 2, kL1 = 3 };  // The localities of `__builtin_prefetch`.

// Zen 5 carries out a prefetch into the L1 cache more reliably than one into the L2 cache. Intel's cores can have only
// a few of the first kind under way. So only the build that AMD's processors choose uses them for whole tiles.
#if defined(JAX_ATTN_AVX512_BF16) && !defined(JAX_ATTN_AMX)
constexpr Cache kCacheForTiles = Cache::kL1;
#else
constexpr Cache kCacheForTiles = Cache::kL2;
#endif

// The address may be invalid, so it is computed as an integer.
template <Cache kInto = kCacheForTiles>
ALWAYS_INLINE void prefetch(const void* base, Index byte_offset) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + byte_offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kInto));
  asm volatile("");  // Or GCC finds that a function which only prefetches has no effect, and deletes the calls to it.
}

class Prefetcher {
 public:
  // `lines_per_vector` is how many cache lines to prefetch for each vector of results that a GEMM computes.
  explicit Prefetcher(Index lines_per_vector = 1) : lines_per_vector_(lines_per_vector) {}

  // Requests a prefetch of one head's rows. The newest request is served first. If too many are waiting, it is dropped.
  void enqueue(const TensorView& tensor, Index example, Index head, Range positions) {
    if (!tensor.data || positions.empty()) return;
    enqueue(tensor.from(example, head, positions.begin), positions.size());
  }

  // `rows.slots` is read when the prefetches are issued. If it has changed by then, other rows are harmlessly
  // prefetched.
  void enqueue(const RowView& rows, Index count) {
    if (size_ < std::ssize(stack_)) stack_[size_++] = {rows, rows.width * bytes_of(rows.dtype), 0, count};
  }

  // Issues the prefetches that are due while a GEMM computes this many `vectors` of results.
  ALWAYS_INLINE void issue(Index vectors) {
    for (Index bytes = vectors * lines_per_vector_ * kCacheLineBytes; bytes > 0 && size_ > 0;) {
      Request& top = stack_[size_ - 1];
      const std::byte* row = top.rows.row<std::byte>(top.done);
      for (Index byte = 0; byte < top.bytes; byte += kCacheLineBytes) prefetch(row, byte);
      bytes -= std::max(top.bytes, kCacheLineBytes);
      if (++top.done == top.count) --size_;
    }
  }

  void issue_all() {
    while (size_ > 0) issue(1);
  }

 private:
  struct Request {
    RowView rows;
    Index bytes, done, count;
  };
  const Index lines_per_vector_;
  Request stack_[16];
  Index size_ = 0;
};

}  // namespace
}  // namespace jax_attn::cpu
