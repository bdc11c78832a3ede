// Reads a tile of keys or values in an order that memory can deliver quickly, and prefetches just ahead of it.
//
// The hardware prefetcher follows a few streams of ascending addresses, each in a memory page of its own. So a tile is
// cut into runs of keys, and each step takes one key from every run, with all of its adjacent heads. On Zen 5 that
// decodes at about 80% of a plain read's rate, where prefetching a whole tile to read it head by head reaches 56%.
#pragma once

#include "cpu/kernels/prefetch.h"

namespace jax_attn::cpu {
namespace {

// A tile's keys or values, for one or more heads.
struct HeadRows {
  RowView first_head = {};
  Index count = 0, heads = 1, head_stride = 0;

  Index head_bytes() const { return first_head.width * bytes_of(first_head.dtype); }
  Index bytes() const { return (heads - 1) * head_stride + head_bytes(); }  // Of one key, over all the heads.
};

// The rows that a kernel reads together: one head of each key of a step.
struct StepRows {
  const std::byte* const* keys;
  Index head_offset;

  StepRows from(Index i) const { return {keys + i, head_offset}; }

  template <typename Element>
  const Element* row(Index i) const {
    return reinterpret_cast<const Element*>(keys[i] + head_offset);
  }
};

class RowStream {
 public:
  enum Order { kRuns, kConsecutive };  // A step takes one key from each run, or the next few keys.

  HeadRows source;
  Index keys_per_step = 0, steps = 0;
  Index step_stride = 0, key_stride = 0;  // Key i of a step is key `step * step_stride + i * key_stride` of the tile.

  // Steps are filled up with the row at `padding`, which has `rows.bytes()`. By default they repeat the last key.
  void start(const HeadRows& rows, Index step_size, Order order, const std::byte* padding = nullptr) {
    source = rows, keys_per_step = step_size, steps = ceil_div(rows.count, step_size);
    step_stride = order == kRuns ? 1 : step_size, key_stride = order == kRuns ? steps : 1;
    for (Index i = 0; i < step_size; ++i) {
      for (Index step = 0; step < steps; ++step) {
        const Index key = step * step_stride + i * key_stride;
        keys_[step * step_size + i] =
            key >= rows.count && padding ? padding : rows.first_head.row<std::byte>(std::min(key, rows.count - 1));
      }
    }
  }

  // Calls `visit(step, head, rows, prefetch_more)` for each head of each step. Near the end, it prefetches the start of
  // `next`. A wide head's prefetches would stall the core if they came at once, so `visit` should spread them over its
  // work by calling `prefetch_more(bytes)` as it reads so many bytes of each row.
  template <typename Visit>
  ALWAYS_INLINE void read(const RowStream& next, Visit visit) const {
    const Index heads = source.heads, head_stride = source.head_stride, step_count = steps, step_size = keys_per_step;
    const Index lead = std::min(ceil_div(kLeadBytes, step_size * source.head_bytes()), step_count * heads);
    Cursor ahead(*this, lead / heads, lead % heads);
    const RowStream* following = &next;
    const auto prefetch_more = [&](Index bytes) INLINE_LAMBDA { ahead.prefetch_rows(bytes); };
    for (Index step = 0; step < step_count; ++step) {
      for (Index head = 0; head < heads; ++head) {
        if (ahead.is_done() && following) ahead = Cursor(*std::exchange(following, nullptr), 0, 0);
        ahead.start_head();
        ahead.prefetch_rows(kBurstBytes);
        visit(step, head, StepRows{keys_ + step * step_size, head * head_stride}, prefetch_more);
        ahead.finish_head();
      }
    }
  }

 private:
  // How far the prefetches run ahead. Measured on Zen 5: this covers memory's latency, and stays in the L1 cache.
  static constexpr Index kLeadBytes = 8 << 10;
  static constexpr Index kBurstBytes = 256;  // How much of each row is prefetched at once, before `visit`.

  // The head of a step that is being prefetched. Its bytes from `byte` to `end_byte` of each key are still to come.
  struct Cursor {
    const std::byte *const *keys, *const *end;
    Index step_size, head_bytes, head_stride, offset, last_offset, byte = 0, end_byte = 0;

    Cursor(const RowStream& stream, Index step, Index head)
        : keys(stream.keys_ + step * stream.keys_per_step),
          end(stream.keys_ + stream.steps * stream.keys_per_step),
          step_size(stream.keys_per_step),
          head_bytes(stream.source.head_bytes()),
          head_stride(stream.source.head_stride),
          offset(head * head_stride),
          last_offset((stream.source.heads - 1) * head_stride) {}

    bool is_done() const { return keys == end; }
    void start_head() { byte = offset, end_byte = is_done() ? offset : offset + head_bytes; }

    ALWAYS_INLINE void prefetch_rows(Index bytes) {
      if (byte >= end_byte) return;
      const Index stop = std::min(byte + round_up(bytes, kCacheLineBytes), end_byte);
      for (Index first = 0; first < step_size; first += 4) {
        const std::byte* const rows[] = {keys[first], keys[first + 1], keys[first + 2], keys[first + 3]};
        for (Index each = byte; each < stop; each += kCacheLineBytes) {
          UNROLLED for (const std::byte* row : rows) prefetch<Cache::kL1>(row, each);
        }
      }
      byte = stop;
    }

    ALWAYS_INLINE void finish_head() {
      if (is_done()) return;
      prefetch_rows(head_bytes);
      if (offset == last_offset) {
        offset = 0, keys += step_size;
      } else {
        offset += head_stride;
      }
    }
  };

  const std::byte* keys_[kTile];  // [step][key of the step]
};

}  // namespace
}  // namespace jax_attn::cpu
