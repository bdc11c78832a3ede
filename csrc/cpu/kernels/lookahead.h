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

// For a kernel that is bound by memory: it fetches a line for each one that it uses, in the order of their addresses.
class Stream {
 public:
  Stream() = default;
  // Through so many `bytes` of each of `count` rows.
  Stream(const Rows& rows, Index bytes, Index count) : rows_(rows), bytes_(bytes), count_(count) { start_row(); }

  // Past the end, it fetches one line again and again.
  template <int kLines = 1>
  ALWAYS_INLINE void fetch() {
    UNROLLED for (int line = 0; line < kLines; ++line) prefetch(row_, at_ + line * kLine);
    if ((at_ += kLines * kLine) >= bytes_) [[unlikely]]
      start_row();
  }

  void fetch_all() {
    while (bytes_) fetch();
  }

 private:
  ALWAYS_INLINE void start_row() {
    at_ = 0;
    if (started_ < count_) {
      row_ = rows_.row<std::byte>(started_++);
    } else {
      bytes_ = 0;
    }
  }

  Rows rows_ = {};
  const void* row_ = &kLine;
  Index bytes_ = 0, count_ = 0, started_ = 0, at_ = 0;
};

}  // namespace
}  // namespace jax_attn::cpu
