// Software prefetching. One head's rows are too far apart for the hardware prefetcher, and a burst of prefetches would
// stall the core, so the GEMMs issue a few between their register blocks.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kCacheLineBytes = 64;

// Prefetches into the L2 cache. The address may be invalid, so it is computed as an integer.
ALWAYS_INLINE void prefetch(const void* base, Index byte_offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + byte_offset), 0, 2);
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

 private:
  struct Request {
    RowView rows;
    Index bytes, done, count;
  };
  const Index lines_per_vector_;
  Request stack_[8];
  Index size_ = 0;
};

// A prefetcher for memory-bound kernels: it prefetches one byte for each byte that the kernel consumes.
//
// The hardware prefetcher runs only a limited distance ahead within each memory page. So a tile is cut into runs of
// rows, which are prefetched concurrently. On Sapphire Rapids, eight runs arrive 1.4 times as fast as one.
class StreamPrefetcher {
  static constexpr Index kRuns = 8, kRunRows = kTile / kRuns;

 public:
  // [i][run]: the address of row i of each run.
  using RowPointers = const void* [kRunRows][kRuns];

  StreamPrefetcher() = default;

  // Will prefetch the first `bytes` of each of `count` rows, at most one tile. `row_pointers` is storage that it
  // borrows.
  StreamPrefetcher(const RowView& rows, Index bytes, Index count, RowPointers& row_pointers)
      : row_pointers_(row_pointers), bytes_(bytes) {
    rows_left_ = ceil_div(count, kRuns);
    for (Index run = 0; run < kRuns; ++run) {
      for (Index i = 0; i < rows_left_; ++i)
        row_pointers[i][run] = rows.row<std::byte>(std::min(run * rows_left_ + i, count - 1));
    }
  }

  // Records that the kernel has consumed kBytes, and prefetches as much.
  template <Index kBytes>
  ALWAYS_INLINE void advance() {
    static_assert(kBytes <= kRuns * kCacheLineBytes);
    if ((pending_bytes_ += kBytes) < kRuns * kCacheLineBytes || rows_left_ == 0) return;
    pending_bytes_ -= kRuns * kCacheLineBytes;
    UNROLLED for (const void* row : *row_pointers_) prefetch(row, byte_offset_);
    if ((byte_offset_ += kCacheLineBytes) >= bytes_) byte_offset_ = 0, ++row_pointers_, --rows_left_;
  }

  void prefetch_all() {
    while (rows_left_) advance<kRuns * kCacheLineBytes>();
  }

 private:
  const void* (*row_pointers_)[kRuns] = nullptr;
  Index bytes_ = 0, rows_left_ = 0, byte_offset_ = 0, pending_bytes_ = 0;
};

// Takes the place of a `StreamPrefetcher` where nothing is to be prefetched.
struct NoStream {
  template <Index kBytes>
  void advance() {}
};

}  // namespace
}  // namespace jax_attn::cpu
