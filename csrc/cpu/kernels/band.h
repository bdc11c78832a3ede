// Which keys a tile of queries may see at all, so that kernels never visit the others.
#pragma once

namespace jax_attn::cpu {
namespace {

// How far from a query's position a key's may be.
struct Window {
  static constexpr Index kUnlimited = Index{1} << 40;  // Beyond any distance, and far from overflow.
  Index left = kUnlimited, right = kUnlimited;
};

// One example's geometry: query i sees key j if both are within their lengths and j - i is from `lowest` to `highest`.
struct Band {
  Range queries, keys;
  Index lowest, highest;
  const Range* hulls = nullptr;  // If there are any, a tile of queries sees no key outside its own.

  // The keys that any of `some` sees.
  Range keys_of(Range some) const {
    some = some & queries;
    if (some.empty()) return {};
    const Range by_diagonals = Range{some.begin + lowest, some.end + highest} & keys;
    if (!hulls) return by_diagonals;
    Range hull;
    for (Index tile = some.begin / kTile; tile * kTile < some.end; ++tile) hull = hull | hulls[tile];
    return by_diagonals & hull;
  }

  bool contains(Range some, Range of_keys) const {
    return of_keys.begin - (some.end - 1) >= lowest && (of_keys.end - 1) - some.begin <= highest;
  }
};

// In order, so that two masks together have the lesser.
enum class Coverage : std::uint8_t { kEmpty, kPartial, kFull };

}  // namespace
}  // namespace jax_attn::cpu
