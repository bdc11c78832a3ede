// Which scores are visible. Every mask is written here, once, as bits: one integer for each row of a tile.
//
// Three steps, each dearer than the last, settle as much as they can. The `Band` of lengths and windows says which
// tiles to visit. Summaries of the segment ids and of the dense mask say that a tile is empty or full. Only the other
// tiles get bits, and these trim the work to the keys that someone sees.
#pragma once

#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// One example's geometry: query i sees key j if both are within their lengths and j - i is from `lowest` to `highest`.
struct Band {
  Range queries, keys;
  Index offset, lowest, highest;

  Band(const Call& call, Index example)
      : queries{0, length(call.query_lengths, example, call.queries)},
        keys{0, length(call.key_lengths, example, call.keys)},
        offset(call.offsets ? call.offsets[example] : 0),
        lowest(offset - call.left),
        highest(offset + call.right) {}

  // The keys that any of `some` sees.
  Range keys_of(Range some) const {
    some = some & queries;
    return some.empty() ? Range{} : Range{some.begin + lowest, some.end + highest} & keys;
  }

  bool contains(Range some, Range of_keys) const {
    return of_keys.begin - (some.end - 1) >= lowest && (of_keys.end - 1) - some.begin <= highest;
  }

 private:
  static Index length(const std::int32_t* lengths, Index example, Index axis) {
    return lengths ? std::clamp<Index>(lengths[example], 0, axis) : axis;
  }
};

// A rectangle of one head's scores, within one tile and within the lengths. Its keys start at a whole vector.
struct Patch {
  Index example, head;
  Range queries, keys;
  const Bits* visible;  // One for each query, counting from the tile's first key. Null if all lanes are visible.

  Index first_row() const { return queries.begin % kTile; }
  Index first_column() const { return keys.begin % kTile; }
};

constexpr Bits bits_below(Index count) { return count <= 0 ? 0 : count >= kTile ? ~Bits{0} : (Bits{1} << count) - 1; }

// Those of a tile's `keys` that cover the set bits, from a whole vector on.
Range trim(Range keys, Bits seen) {
  if (seen == 0) return {};
  return {keys.begin + std::countr_zero(seen) / kLanes * kLanes, keys.begin + kTile - std::countl_zero(seen)};
}

enum class Coverage : std::uint8_t { kEmpty, kPartial, kFull };

class Masks {
 public:
  Masks(const Call& call, const Workers& workers) : call_(call) {
    if (call.query_segments) {
      query_ids_ = summarise_ids(call.query_segments, call.queries, &Band::queries);
      key_ids_ = summarise_ids(call.key_segments, call.keys, &Band::keys);
    }
    if (call.mask) summarise_dense(workers);
  }

  // For a tile's `queries` and `keys`, both within the lengths. If it is partial, `visible` gets a row for each query.
  Coverage cover(const Band& band, Index example, Index head, Range queries, Range keys, Bits* visible) const {
    if ((band.keys_of(queries) & keys).empty()) return Coverage::kEmpty;
    const Coverage by_ids = call_.query_segments ? cover_by_ids(example, queries, keys) : Coverage::kFull;
    const Coverage by_dense = call_.mask ? cover_by_dense(example, head, queries, keys) : Coverage::kFull;
    if (by_ids == Coverage::kEmpty || by_dense == Coverage::kEmpty) return Coverage::kEmpty;
    if (by_ids == Coverage::kFull && by_dense == Coverage::kFull && band.contains(queries, keys) &&
        keys.size() % kLanes == 0) {
      return Coverage::kFull;
    }

    for (Index i = 0; i < queries.size(); ++i) {
      const Index diagonal = queries.begin + i - keys.begin;
      visible[i] = bits_below(std::min(diagonal + band.highest + 1, keys.size())) & ~bits_below(diagonal + band.lowest);
    }
    if (by_ids == Coverage::kPartial) keep_equal_ids(example, queries, keys, visible);
    if (by_dense == Coverage::kPartial) {
      const Rows rows = call_.mask.from(call_.mask.matrix_of(example, head), queries.begin, keys);
      for (Index i = 0; i < queries.size(); ++i) visible[i] &= dense_bits(rows, i);
    }
    return Coverage::kPartial;
  }

  // Calls `visit` with patches that hold all of a tile's visible scores, and with none if there are none.
  template <typename Visit>
  void for_each_patch(const Band& band, Index example, Index head, Range queries, Range keys, Visit visit) const {
    Bits visible[kTile];
    const Coverage coverage = cover(band, example, head, queries, keys, visible);
    if (coverage == Coverage::kEmpty) return;

    // Each strip of rows is trimmed by itself, and neighbours with the same keys are joined again.
    const auto keys_of_strip = [&](Index first) {
      if (coverage == Coverage::kFull) return keys;
      Bits seen = 0;
      for (Index i = first; i < std::min(first + kStrip, queries.size()); ++i) seen |= visible[i];
      return trim(keys, seen);
    };
    for (Index first = 0, end; first < queries.size(); first = end) {
      const Range seen = keys_of_strip(first);
      for (end = first + kStrip; end < queries.size() && keys_of_strip(end) == seen;) end += kStrip;
      if (seen.empty()) continue;
      const Range rows = Range{queries.begin + first, queries.begin + end} & queries;
      visit(Patch{example, head, rows, seen, coverage == Coverage::kFull ? nullptr : visible + first});
    }
  }

 private:
  static constexpr Index kStrip = 16;
  static_assert(kStrip % kLanes == 0, "a patch's row statistics start at a whole vector");

  struct Ids {
    std::int32_t least, greatest;
  };

  // [B][tiles]
  std::vector<Ids> summarise_ids(const std::int32_t* ids, Index axis, Range Band::* length) const {
    const Index tiles = ceil_div(axis, kTile);
    std::vector<Ids> summary(call_.batch * tiles);
    for (Index example = 0; example < call_.batch; ++example, ids += axis) {
      const Range valid = Band(call_, example).*length;
      for (Index tile = 0; tile * kTile < valid.end; ++tile) {
        const Range some = piece(tile, kTile) & valid;
        const auto [least, greatest] = std::minmax_element(ids + some.begin, ids + some.end);
        summary[example * tiles + tile] = {*least, *greatest};
      }
    }
    return summary;
  }

  Coverage cover_by_ids(Index example, Range queries, Range keys) const {
    const Ids q = query_ids_[example * ceil_div(call_.queries, kTile) + queries.begin / kTile];
    const Ids k = key_ids_[example * ceil_div(call_.keys, kTile) + keys.begin / kTile];
    if (q.greatest < k.least || k.greatest < q.least) return Coverage::kEmpty;
    return q.least == k.greatest && q.greatest == k.least ? Coverage::kFull : Coverage::kPartial;
  }

  void keep_equal_ids(Index example, Range queries, Range keys, Bits* visible) const {
    const std::int32_t* query_ids = call_.query_segments + example * call_.queries + queries.begin;
    const std::int32_t* key_ids = call_.key_segments + example * call_.keys + keys.begin;
    Bits equal = 0;
    for (Index i = 0; i < queries.size(); ++i) {
      if (i == 0 || query_ids[i] != query_ids[i - 1]) {
        equal = 0;
        for (Index j = 0; j < keys.size(); j += kLanes) {
          equal |= equal_lanes(load_up_to<Ints>(key_ids + j, (keys.size() - j) * 4), query_ids[i]) << j;
        }
      }
      visible[i] &= equal;
    }
  }

  // Where the keys share one element, all bits follow it.
  Bits dense_bits(const Rows& rows, Index i) const {
    const Bits bits = nonzero_bytes(rows.row<std::uint8_t>(i), rows.width);
    return call_.mask.keys == 1 ? -bits : bits;
  }

  // [the mask's matrices][its tiles of queries][its tiles of keys]: a 4096th of a full mask.
  void summarise_dense(const Workers& workers) {
    const PerScore& mask = call_.mask;
    const Index query_tiles = ceil_div(mask.queries, kTile), key_tiles = ceil_div(mask.keys, kTile);
    const Index strips = mask.examples * mask.heads * query_tiles;
    dense_.resize(strips * key_tiles);
    constexpr double kCostOfByte = 8;
    workers.run(strips, kCostOfByte * mask.examples * mask.heads * mask.queries * mask.keys,
                [&](Index strip, Scratch&) {
                  const Range queries = piece(strip % query_tiles, kTile) & Range{0, mask.queries};
                  Coverage* summary = &dense_[strip * key_tiles];
                  for (Index query = queries.begin; query < queries.end; ++query) {
                    const auto* row = mask.from(strip / query_tiles, query, {}).row<std::uint8_t>(0);
                    for (Index tile = 0; tile < key_tiles; ++tile) {
                      const Index count = std::min(kTile, mask.keys - tile * kTile);
                      const Bits bits = nonzero_bytes(row + tile * kTile, count);
                      const Coverage own = bits == 0                   ? Coverage::kEmpty
                                           : bits == bits_below(count) ? Coverage::kFull
                                                                       : Coverage::kPartial;
                      summary[tile] = query == queries.begin || summary[tile] == own ? own : Coverage::kPartial;
                    }
                  }
                });
  }

  Coverage cover_by_dense(Index example, Index head, Range queries, Range keys) const {
    const PerScore& mask = call_.mask;
    const Index strip =
        mask.matrix_of(example, head) * ceil_div(mask.queries, kTile) + (mask.queries > 1 ? queries.begin / kTile : 0);
    return dense_[strip * ceil_div(mask.keys, kTile) + (mask.keys > 1 ? keys.begin / kTile : 0)];
  }

  const Call& call_;
  std::vector<Ids> query_ids_, key_ids_;
  std::vector<Coverage> dense_;
};

}  // namespace
}  // namespace jax_attn::cpu
