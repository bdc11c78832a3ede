// The masks that are defined by one integer for each token: positions and segment ids.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

// An index of one example's keys by their position or segment id, which finds the keys that have given values.
class KeyRangeIndex {
 public:
  KeyRangeIndex(const std::int32_t* values, Index length) {
    for (Index key = 0; key < length; ++key) {
      if (key == 0 || values[key] != values[key - 1]) runs_.push_back({values[key], {key, key}});
      ++runs_.back().keys.end;
    }
    std::ranges::sort(runs_, {}, &Run::value);

    Index count = 0;
    for (const Run run : runs_) {
      if (count == 0 || run.value != runs_[count - 1].value) runs_[count++] = run;
      runs_[count - 1].keys = runs_[count - 1].keys | run.keys;
    }
    runs_.resize(count);

    Index begin = length, end = 0;
    for (Index i = 0, mirrored = count - 1; i < count; ++i, --mirrored) {
      runs_[i].prefix_max_end = end = std::max(end, runs_[i].keys.end);
      runs_[mirrored].suffix_min_begin = begin = std::min(begin, runs_[mirrored].keys.begin);
    }
  }

  // Returns a range that contains every key with min_value <= value <= max_value. It is the smallest such range if only
  // one value matches, or if the keys are sorted by value.
  Range key_range(Index min_value, Index max_value) const {
    const auto first = std::ranges::lower_bound(runs_, min_value, {}, &Run::value);
    const auto end = std::ranges::upper_bound(runs_, max_value, {}, &Run::value);
    if (end <= first) return {};
    return end - first == 1 ? first->keys : Range{first->suffix_min_begin, end[-1].prefix_max_end};
  }

 private:
  struct Run {
    Index value;
    Range keys;
    Index suffix_min_begin = 0, prefix_max_end = 0;
  };
  std::vector<Run> runs_;  // One for each distinct value, sorted by value.
};

// A query sees the keys whose values are within a window around its own value. For segment ids that window is {0, 0}.
class TokenMask {
 public:
  TokenMask(const Call& call, const char* query_name, const char* key_name)
      : queries_(call.array<std::int32_t>(query_name, "bt"), call.batch, call.queries),
        keys_(call.array<std::int32_t>(key_name, "bs"), call.batch, call.keys) {
    if (queries_.values || keys_.values) call.require_present(query_name), call.require_present(key_name);
  }

  explicit operator bool() const { return queries_.values; }

  // Intersects each query tile's entry in `key_bounds` with the range of keys that this mask lets it see.
  void narrow_key_bounds(Window window, Index example, Range* key_bounds) const {
    if (!*this) return;
    const KeyRangeIndex keys(keys_.from(example, 0), keys_.length);
    const std::int32_t* values = queries_.from(example, 0);
    for (Index tile = 0; tile < queries_.tiles; ++tile) {
      const Range tokens = nth_interval(tile, kTile) & Range{0, queries_.length};
      const auto [min_value, max_value] = queries_.min_max_of(example, tokens);
      Range key_range;
      if (window.left + window.right > 0) {
        key_range = keys.key_range(min_value - window.left, max_value + window.right);
      } else {  // Look up each id separately: adjacent documents may have unrelated ids.
        for (Index i = tokens.begin; i < tokens.end; ++i) {
          if (i == tokens.begin || values[i] != values[i - 1])
            key_range = key_range | keys.key_range(values[i], values[i]);
        }
      }
      key_bounds[tile] = key_bounds[tile] & key_range;
    }
  }

  Coverage classify_tile(Window window, Index example, Range queries, Range keys) const {
    if (!*this) return Coverage::kFull;
    const MinMax q = queries_.min_max_of(example, queries), k = keys_.min_max_of(example, keys);
    if (q.min_value - k.max_value > window.left || k.min_value - q.max_value > window.right) return Coverage::kEmpty;
    const bool all_within = q.max_value - k.min_value <= window.left && k.max_value - q.min_value <= window.right;
    return all_within ? Coverage::kFull : Coverage::kPartial;
  }

  // Clears the bits of `visible` for the scores that this mask hides.
  void apply(Window window, Index example, Range queries, Range keys, BitMask* visible) const {
    const std::int32_t *query_values = queries_.from(example, queries.begin),
                       *key_values = keys_.from(example, keys.begin);
    BitMask within = 0;
    for (Index i = 0; i < queries.size(); ++i) {
      if (i == 0 || query_values[i] != query_values[i - 1]) {
        const std::int32_t min_value = std::max<Index>(query_values[i] - window.left, INT32_MIN);
        const std::int32_t max_value = std::min<Index>(query_values[i] + window.right, INT32_MAX);
        within = 0;
        for (Index j = 0; j < keys.size(); j += kLanes) {
          within |= lanes_in_range(load_partial<Ints>(key_values + j, (keys.size() - j) * 4), min_value, max_value)
                    << j;
        }
      }
      visible[i] &= within;
    }
  }

 private:
  struct MinMax {
    Index min_value, max_value;
  };

  // The [B][length] values of the queries or of the keys, with the minimum and maximum of each tile.
  struct TokenValues {
    const std::int32_t* values;
    Index length, tiles;
    std::vector<MinMax> tile_min_max;

    TokenValues(const std::int32_t* values, Index batch, Index length)
        : values(values), length(length), tiles(ceil_div(length, kTile)), tile_min_max(values ? batch * tiles : 0) {
      for (Index at = 0; at < std::ssize(tile_min_max); ++at) {
        const Range tokens = nth_interval(at % tiles, kTile) & Range{0, length};
        const auto [min_value, max_value] =
            std::minmax_element(from(at / tiles, tokens.begin), from(at / tiles, tokens.end));
        tile_min_max[at] = {*min_value, *max_value};
      }
    }

    const std::int32_t* from(Index example, Index token) const { return values + example * length + token; }
    MinMax min_max_of(Index example, Range tile) const { return tile_min_max[example * tiles + tile.begin / kTile]; }
  };

  const TokenValues queries_, keys_;
};

}  // namespace
}  // namespace jax_attn::cpu
