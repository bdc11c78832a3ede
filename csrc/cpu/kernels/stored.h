// A tile of keys and values as a cache stores them: in which slots, and with which scales.
#pragma once

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

class StoredTile {
 public:
  StoredTile(const Call& call, Index example) : call_(call), example_(example) {}

  // Moves to these keys, which are at most a tile.
  void find(Range keys) {
    keys_ = keys;
    call_.pages.find(example_, keys, slots_);
  }

  Range keys() const { return keys_; }

  // Of the call's keys or values, from one of the tile's keys on.
  Rows rows(const Sequence& source, Index head, Index key) const {
    return source.at(example_, head, slots_ + (key - keys_.begin));
  }

  void announce(const Sequence& source, Index head, Lookahead& lookahead) const {
    if (!keys_.empty()) lookahead.expect(rows(source, head, keys_.begin), keys_.size());
  }

  // Through the rows of some heads, which lie side by side.
  Stream stream(const Sequence& source, Range heads) const {
    if (!source.data || keys_.empty()) return {};
    return {rows(source, heads.begin, keys_.begin), heads.size() * source.head_stride, keys_.size()};
  }

  // Multiplies column j of some rows by the scale of key j, if there are `scales`.
  void scale_columns(const Sequence& scales, Index head, Panel panel, Index count) const {
    if (!scales.data) return;
    float factors[kTile] = {};
    const Rows own = rows(scales, head, keys_.begin);
    for (Index j = 0; j < keys_.size(); ++j) factors[j] = *own.row<float>(j);
    for (Index i = 0; i < count; ++i) {
      for (Index j = 0; j < keys_.size(); j += kLanes) store(panel[i] + j, load(panel[i] + j) * load(factors + j));
    }
  }

  // The same for row j.
  void scale_rows(const Sequence& scales, Index head, Panel panel, Index width) const {
    for (Index j = 0; scales.data && j < keys_.size(); ++j) {
      const float factor = *rows(scales, head, keys_.begin).row<float>(j);
      for (Index d = 0; d < width; d += kLanes) store(panel[j] + d, load(panel[j] + d) * factor);
    }
  }

 private:
  const Call& call_;
  const Index example_;
  Range keys_;
  std::int32_t slots_[kTile];
};

// The tile that a kernel works on, and the one after it, whose rows are on their way.
class StoredTiles {
 public:
  StoredTiles(const Call& call, Index example) : tiles_{{call, example}, {call, example}} {}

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
