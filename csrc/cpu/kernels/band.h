// Bounds the keys that a tile of queries can see, so that kernels never visit the other tiles of keys.
#pragma once

namespace jax_attn::cpu {
namespace {

// A sliding window: how far a key's position may be to the left and to the right of the query's.
struct Window {
  static constexpr Index kUnlimited = Index{1} << 40;  // Larger than any distance, and far from overflow.
  Index left = kUnlimited, right = kUnlimited;
};

// For each example, the position of its first query among its keys.
class QueryOffsets {
 public:
  explicit QueryOffsets(const Call& call) : call_(call), offsets_(call.array<std::int32_t>("offsets", "b")) {}

  Index operator[](Index example) const {
    return call_.is_packed() ? call_.packed[example].offset : offsets_ ? offsets_[example] : 0;
  }

 private:
  const Call& call_;
  const std::int32_t* const offsets_;
};

// One example's lengths and window: query i sees key j only if both are within their lengths and min_diagonal <= j - i
// <= max_diagonal.
struct Band {
  Range queries, keys;
  Index min_diagonal, max_diagonal;
  // If not null: for each tile of queries, a range that contains all keys that its segment ids and positions let it
  // see.
  const Range* key_bounds = nullptr;

  // A range that contains every key that a query in `query_range` sees.
  Range visible_keys(Range query_range) const {
    query_range = query_range & queries;
    if (query_range.empty()) return {};
    const Range by_diagonals = Range{query_range.begin + min_diagonal, query_range.end + max_diagonal} & keys;
    if (!key_bounds) return by_diagonals;
    Range bounds;
    for (Index tile = query_range.begin / kTile; tile * kTile < query_range.end; ++tile)
      bounds = bounds | key_bounds[tile];
    return by_diagonals & bounds;
  }

  // Whether every score of this rectangle lies between the two diagonals.
  bool contains(Range query_range, Range key_range) const {
    return key_range.begin - (query_range.end - 1) >= min_diagonal &&
           (key_range.end - 1) - query_range.begin <= max_diagonal;
  }
};

// Whether none, some or all of a tile's scores are visible. The intersection of two masks has at most the smaller
// value.
enum class Coverage : std::uint8_t { kEmpty, kPartial, kFull };

}  // namespace
}  // namespace jax_attn::cpu
