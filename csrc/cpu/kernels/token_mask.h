// The masks that have one integer for each token: positions and segment ids.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

// Where the values of one example's keys occur.
class Occurrences {
 public:
  Occurrences(const std::int32_t* values, Index length) {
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
      runs_[i].end_up_to_here = end = std::max(end, runs_[i].keys.end);
      runs_[mirrored].begin_from_here = begin = std::min(begin, runs_[mirrored].keys.begin);
    }
  }

  // Keys among which are all with a value from `least` to `greatest`. It is tight for one value, and for sorted ones.
  Range hull(Index least, Index greatest) const {
    const auto first = std::ranges::lower_bound(runs_, least, {}, &Run::value);
    const auto end = std::ranges::upper_bound(runs_, greatest, {}, &Run::value);
    if (end <= first) return {};
    return end - first == 1 ? first->keys : Range{first->begin_from_here, end[-1].end_up_to_here};
  }

 private:
  struct Run {
    Index value;
    Range keys;
    Index begin_from_here = 0, end_up_to_here = 0;
  };
  std::vector<Run> runs_;  // One for each value, in their order.
};

// A query sees the keys whose values are within a window of its own. For segment ids that is a window of nothing.
class TokenMask {
 public:
  TokenMask(const Call& call, const char* query_name, const char* key_name)
      : queries_(call.array<std::int32_t>(query_name, "bt"), call.batch, call.queries),
        keys_(call.array<std::int32_t>(key_name, "bs"), call.batch, call.keys) {
    if (queries_.values || keys_.values) call.require_present(query_name), call.require_present(key_name);
  }

  explicit operator bool() const { return queries_.values; }

  // Narrows the hull of each tile of an example's queries.
  void narrow(Window window, Index example, Range* hulls) const {
    if (!*this) return;
    const Occurrences keys(keys_.from(example, 0), keys_.length);
    const std::int32_t* values = queries_.from(example, 0);
    for (Index tile = 0; tile < queries_.tiles; ++tile) {
      const Range some = piece(tile, kTile) & Range{0, queries_.length};
      const auto [least, greatest] = queries_.span_of(example, some);
      Range hull;
      if (window.left + window.right > 0) {
        hull = keys.hull(least - window.left, greatest + window.right);
      } else {  // Neighbouring documents may have any ids.
        for (Index i = some.begin; i < some.end; ++i) {
          if (i == some.begin || values[i] != values[i - 1]) hull = hull | keys.hull(values[i], values[i]);
        }
      }
      hulls[tile] = hulls[tile] & hull;
    }
  }

  Coverage cover(Window window, Index example, Range queries, Range keys) const {
    if (!*this) return Coverage::kFull;
    const Span q = queries_.span_of(example, queries), k = keys_.span_of(example, keys);
    if (q.least - k.greatest > window.left || k.least - q.greatest > window.right) return Coverage::kEmpty;
    const bool all_within = q.greatest - k.least <= window.left && k.greatest - q.least <= window.right;
    return all_within ? Coverage::kFull : Coverage::kPartial;
  }

  void keep_within(Window window, Index example, Range queries, Range keys, Bits* visible) const {
    const std::int32_t *of_query = queries_.from(example, queries.begin), *of_key = keys_.from(example, keys.begin);
    Bits within = 0;
    for (Index i = 0; i < queries.size(); ++i) {
      if (i == 0 || of_query[i] != of_query[i - 1]) {
        const std::int32_t least = std::max<Index>(of_query[i] - window.left, INT32_MIN);
        const std::int32_t greatest = std::min<Index>(of_query[i] + window.right, INT32_MAX);
        within = 0;
        for (Index j = 0; j < keys.size(); j += kLanes) {
          within |= lanes_within(load_up_to<Ints>(of_key + j, (keys.size() - j) * 4), least, greatest) << j;
        }
      }
      visible[i] &= within;
    }
  }

 private:
  struct Span {
    Index least, greatest;
  };

  // [B][length] values, and the span of each tile of them.
  struct Side {
    const std::int32_t* values;
    Index length, tiles;
    std::vector<Span> spans;

    Side(const std::int32_t* values, Index batch, Index length)
        : values(values), length(length), tiles(ceil_div(length, kTile)), spans(values ? batch * tiles : 0) {
      for (Index at = 0; at < std::ssize(spans); ++at) {
        const Range some = piece(at % tiles, kTile) & Range{0, length};
        const auto [least, greatest] = std::minmax_element(from(at / tiles, some.begin), from(at / tiles, some.end));
        spans[at] = {*least, *greatest};
      }
    }

    const std::int32_t* from(Index example, Index token) const { return values + example * length + token; }
    Span span_of(Index example, Range tile) const { return spans[example * tiles + tile.begin / kTile]; }
  };

  const Side queries_, keys_;
};

}  // namespace
}  // namespace jax_attn::cpu
