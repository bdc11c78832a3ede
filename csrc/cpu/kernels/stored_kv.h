// Locates tiles of keys and values in a KV cache that may be paged or quantised, and iterates over them.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/row_stream.h"

namespace jax_attn::cpu {
namespace {

// Multiplies column j of the panel by factors[j].
void scale_columns(Panel panel, Index rows, Index columns, const float* factors) {
  for (Index j = 0; j < columns; j += kLanes) {
    const Vec factor = load(factors + j);
    for (Index i = 0; i < rows; ++i) store(panel[i] + j, load(panel[i] + j) * factor);
  }
}

// Writes one row of the tile `to` for each head, with the scale of key j in column j, and zeros after the last.
void gather_scales(Panel to, const HeadRows& scales) {
  const RowView first_head = scales.first_head;
  const Index count = scales.count, heads = scales.heads, head_stride = scales.head_stride / sizeof(float);
  if (count < kTile) clear(to, heads);
  // A full tile's adjacent heads are transposed in registers, a whole vector of them at a time.
  const Index transposed_heads = count == kTile && head_stride == 1 ? heads - heads % kLanes : 0;
  for (Index head = 0; head < transposed_heads; head += kLanes) {
    for (Index j = 0; j < kTile; j += kLanes) {
      Vec block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = load(first_head.row<float>(j + i) + head);
      transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(to.data + (head + i) * kTile + j, block[i]);
    }
  }
  for (Index j = 0; j < count && transposed_heads < heads; ++j) {
    const float* from = first_head.row<float>(j);
    for (Index head = transposed_heads; head < heads; ++head) to.data[head * kTile + j] = from[head * head_stride];
  }
}

class KvTile {
 public:
  // `window_start` is the leftmost key in the window of the example's first query. No query sees a key before it.
  KvTile(const Call& call, Index example, Index window_start)
      : call_(call), example_(example), window_start_(window_start) {}

  // Points this object at `keys`, which span at most one tile, and looks up their slots.
  void locate(Range keys) {
    keys_ = keys;
    call_.pages.find_slots(example_, keys, slots_);

    // Pages before the window may have been freed and may hold NaN, which a weight of 0 would not keep out. So those
    // keys, which are masked anyway, read the slot of the window's first key.
    const Index freed = window_start_ - keys.begin;
    if (call_.pages.table && freed > 0 && freed < keys.size()) std::fill_n(slots_, freed, slots_[freed]);
  }

  Range keys() const { return keys_; }

  // The rows of `source` (keys, values or scales) for one head, from `key` to the end of the tile.
  RowView rows(const TensorView& source, Index head, Index key) const {
    return source.at(example_, head, slots_ + (key - keys_.begin));
  }

  void enqueue_prefetch(const TensorView& source, Index head, Prefetcher& prefetcher) const {
    if (!keys_.empty()) prefetcher.enqueue(rows(source, head, keys_.begin), keys_.size());
  }

  // All the tile's rows of `source`, for several heads.
  HeadRows rows(const TensorView& source, Range heads) const {
    return {rows(source, heads.begin, keys_.begin), keys_.size(), heads.size(), source.head_stride};
  }

  // Prefetches the quantisation scales of all heads, which are contiguous within a page.
  void prefetch_scales(const TensorView& scales) const {
    if (!scales.data || keys_.empty()) return;
    const RowView scale_rows_view = rows(scales, 0, keys_.begin);
    const Index keys_per_line = std::max<Index>(kCacheLineBytes / std::max<Index>(scale_rows_view.stride, 1), 1);
    for (Index j = 0; j < keys_.size(); j += keys_per_line) prefetch<Cache::kL1>(scale_rows_view.row<float>(j), 0);
  }

  void read_scales(Panel to, const TensorView& scales, Range heads) const {
    if (scales.data) gather_scales(to, rows(scales, heads));
  }

 private:
  const Call& call_;
  const Index example_, window_start_;
  Range keys_;
  std::int32_t slots_[kTile];
};

// Holds the tile that a kernel is working on, and the next one, which is being prefetched.
class KvTileIterator {
 public:
  KvTileIterator(const Call& call, Index example, Index window_start)
      : tiles_{{call, example, window_start}, {call, example, window_start}} {}

  const KvTile& current() const { return tiles_[current_]; }
  const KvTile& next() const { return tiles_[!current_]; }

  void advance_to(Range keys, Range next_keys) {
    current_ = !current_;
    if (current().keys() != keys) tiles_[current_].locate(keys);
    tiles_[!current_].locate(next_keys);
  }

 private:
  KvTile tiles_[2];
  bool current_ = false;
};

}  // namespace
}  // namespace jax_attn::cpu
