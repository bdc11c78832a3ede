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
    if (!sequence.data || positions.empty()) return;
    expect(sequence.from(example, head, positions.begin), positions.size());
  }

  // If the rows' slots have changed by then, other rows are fetched.
  void expect(const Rows& rows, Index count) {
    if (waiting_ < std::ssize(stack_)) stack_[waiting_++] = {rows, rows.width * bytes_of(rows.dtype), 0, count};
  }

  ALWAYS_INLINE void fetch(Index vectors) {
    for (Index bytes = vectors * pace_ * kLine; bytes > 0 && waiting_ > 0;) {
      Pending& top = stack_[waiting_ - 1];
      const std::byte* row = top.rows.row<std::byte>(top.done);
      for (Index byte = 0; byte < top.bytes; byte += kLine) prefetch(row, byte);
      bytes -= std::max(top.bytes, kLine);
      if (++top.done == top.count) --waiting_;
    }
  }

 private:
  struct Pending {
    Rows rows;
    Index bytes, done, count;
  };
  const Index pace_;
  Pending stack_[8];
  Index waiting_ = 0;
};

// For a kernel that is bound by memory: it fetches a byte for each one that it uses.
//
// The processor runs ahead by itself, but only so far within each page of memory. So a tile is cut into runs of rows,
// and those are fetched side by side. On Sapphire Rapids, eight runs arrive 1.4 times as fast as one.
class Stream {
  static constexpr Index kRuns = 8, kRunRows = kTile / kRuns;

 public:
  // Where the rows begin: the first of each run, then the second, and so on.
  using Starts = const void* [kRunRows][kRuns];

  Stream() = default;

  // Through so many `bytes` of each of `count` rows, which are at most a tile.
  Stream(const Rows& rows, Index bytes, Index count, Starts& starts) : starts_(starts), bytes_(bytes) {
    rows_left_ = ceil_div(count, kRuns);
    for (Index run = 0; run < kRuns; ++run) {
      for (Index i = 0; i < rows_left_; ++i)
        starts[i][run] = rows.row<std::byte>(std::min(run * rows_left_ + i, count - 1));
    }
  }

  template <Index kBytes>
  ALWAYS_INLINE void keep_up_with() {
    static_assert(kBytes <= kRuns * kLine);
    if ((owed_ += kBytes) < kRuns * kLine || rows_left_ == 0) return;
    owed_ -= kRuns * kLine;
    UNROLLED for (const void* row : *starts_) prefetch(row, at_);
    if ((at_ += kLine) >= bytes_) at_ = 0, ++starts_, --rows_left_;
  }

  void fetch_all() {
    while (rows_left_) keep_up_with<kRuns * kLine>();
  }

 private:
  const void* (*starts_)[kRuns] = nullptr;
  Index bytes_ = 0, rows_left_ = 0, at_ = 0, owed_ = 0;
};

}  // namespace
}  // namespace jax_attn::cpu
