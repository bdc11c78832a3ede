// A tile of keys and values as a cache stores them: in which slots, and with which scales.
#pragma once

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Multiplies column j of some rows by factors[j].
void scale_columns(Panel panel, Index rows, Index columns, const float* factors) {
  for (Index j = 0; j < columns; j += kLanes) {
    const Vec factor = load(factors + j);
    for (Index i = 0; i < rows; ++i) store(panel[i] + j, load(panel[i] + j) * factor);
  }
}

// The same for row i.
void scale_rows(Panel panel, Index rows, Index columns, const float* factors) {
  for (Index i = 0; i < rows; ++i) {
    const float factor = factors[i];
    for (Index j = 0; j < columns; j += kLanes) store(panel[i] + j, load(panel[i] + j) * factor);
  }
}

class StoredTile {
 public:
  // `window_start` is the first key that the example's first query may see, and so the first that any may.
  StoredTile(const Call& call, Index example, Index window_start)
      : call_(call), example_(example), window_start_(window_start) {}

  // Moves to these keys, which are at most a tile.
  void find(Range keys) {
    keys_ = keys;
    call_.pages.find(example_, keys, slots_);

    // Pages before the window may have been freed and may hold NaN, which a weight of 0 would not keep out. So those
    // keys, which are masked anyway, read the slot of the window's first key.
    const Index freed = window_start_ - keys.begin;
    if (call_.pages.table && freed > 0 && freed < keys.size()) std::fill_n(slots_, freed, slots_[freed]);
  }

  Range keys() const { return keys_; }

  // Of the call's keys or values, from one of the tile's keys on.
  Rows rows(const Sequence& source, Index head, Index key) const {
    return source.at(example_, head, slots_ + (key - keys_.begin));
  }

  void announce(const Sequence& source, Index head, Lookahead& lookahead) const {
    if (!keys_.empty()) lookahead.expect(rows(source, head, keys_.begin), keys_.size());
  }

  // Prefetches the rows of these heads if they lie side by side, and otherwise those of the first.
  Stream stream(const Sequence& source, Range heads, Stream::Starts& starts) const {
    if (keys_.empty()) return {};
    const Index bytes =
        source.head_stride < source.position_stride ? heads.size() * source.head_stride : source.position_stride;
    return {rows(source, heads.begin, keys_.begin), bytes, keys_.size(), starts};
  }

  // Fetches the scales of all heads. Those of a page lie together.
  void fetch(const Sequence& scales) const {
    if (!scales.data || keys_.empty()) return;
    const Rows all = rows(scales, 0, keys_.begin);
    const Index keys_per_line = std::max<Index>(kLine / std::max<Index>(all.stride, 1), 1);
    for (Index j = 0; j < keys_.size(); j += keys_per_line) prefetch(all.row<float>(j), 0);
  }

  // Gives `to` a row for each of these heads, with the scale of key j in column j. It needs whole vectors of rows.
  void read_scales(Panel to, const Sequence& scales, Range heads) const {
    if (!scales.data) return;
    if (!scales.has_adjacent_heads()) {
      for (Index head = heads.begin; head < heads.end; ++head) {
        const Rows own = rows(scales, head, keys_.begin);
        float* row = to[head - heads.begin];
        for (Index j = 0; j < kTile; ++j) row[j] = j < keys_.size() ? *own.row<float>(j) : 0;
      }
      return;
    }
    Rows own = rows(scales, heads.begin, keys_.begin);
    own.width = heads.size();
    pack_transposed(to, own, keys_.size());
  }

 private:
  const Call& call_;
  const Index example_, window_start_;
  Range keys_;
  std::int32_t slots_[kTile];
};

// The tile that a kernel works on, and the one after it, whose rows are on their way.
class StoredTiles {
 public:
  StoredTiles(const Call& call, Index example, Index window_start)
      : tiles_{{call, example, window_start}, {call, example, window_start}} {}

  const StoredTile& now() const { return tiles_[turn_]; }
  const StoredTile& next() const { return tiles_[!turn_]; }

  void move_to(Range keys, Range next_keys) {
    turn_ = !turn_;
    if (now().keys() != keys) tiles_[turn_].find(keys);
    tiles_[!turn_].find(next_keys);
  }

 private:
  StoredTile tiles_[2];
  bool turn_ = false;
};

}  // namespace
}  // namespace jax_attn::cpu
