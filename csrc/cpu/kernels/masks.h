// Which scores are visible. Every mask is written here, once, as bits: one integer for each row of a tile.
//
// Three steps, each dearer than the last, settle as much as they can. The `Band` of lengths, windows and documents
// says which tiles to visit. Summaries of the masks that are arrays say that a tile is empty or full. Only the other
// tiles get bits, and these trim the work to the keys that someone sees.
#pragma once

#include "cpu/kernels/interpreter.h"
#include "cpu/kernels/token_mask.h"

namespace jax_attn::cpu {
namespace {

// A rectangle of one head's scores, within one tile and within the lengths. Its keys start at a whole vector.
struct Patch : Rectangle {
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

// A user's `mask_mod`. XLA has classed its tiles, and its program runs on those that may be partial.
class FunctionMask {
 public:
  explicit FunctionMask(const Call& call)
      : program_(call, "mask_mod", {}), tiles_(call.table("mask_mod_tiles")), across_(ceil_div(call.keys, kTile)) {
    const bool has_all = tiles_.firsts || tiles_.entries == ceil_div(call.queries, kTile) * across_;
    const bool has_tiles = tiles_.dtype == DType::kUInt8 && has_all;
    require(program_ ? has_tiles : !tiles_, "mask_mod_tiles", "does not fit `mask_mod`");
  }

  Coverage cover(Index example, Index head, Range queries, Range keys) const {
    if (!program_) return Coverage::kFull;
    const auto* tiles = tiles_.row<std::uint8_t>(tiles_.row_of(example, head));
    const Index tile = queries.begin / kTile * across_ + keys.begin / kTile;
    const int seen = tiles[tiles_.place_of(example, tile, 1)];  // 1 for a True, and 2 for a False.
    return seen == 1 ? Coverage::kFull : seen == 2 ? Coverage::kEmpty : Coverage::kPartial;
  }

  void keep_allowed(Index example, Index head, Range queries, Range keys, Bits* visible) const {
    interpret(program_, {example, head, queries, keys}, {}, [&](Index first, Index rows, const Register& allowed) {
      for (Index i = 0; i < rows; ++i) {
        Bits bits = 0;
        for (Index j = 0; j < keys.size(); j += kLanes) bits |= lanes_within(allowed.at<Ints>(i, j), 1, 1) << j;
        visible[first + i] &= bits;
      }
    });
  }

 private:
  const Program program_;
  const Table tiles_;
  const Index across_;
};

class Masks {
 public:
  Masks(const Call& call, const Workers& workers)
      : call_(call),
        query_lengths_(call.array<std::int32_t>("query_lengths", "b")),
        key_lengths_(call.array<std::int32_t>("key_lengths", "b")),
        offsets_(call.array<std::int32_t>("offsets", "b")),
        lefts_(call.array<std::uint32_t>("lefts", "b")),
        rights_(call.array<std::uint32_t>("rights", "b")),
        window_{side("left"), side("right")},
        positions_(call, "query_positions", "key_positions"),
        segments_(call, "query_segments", "key_segments"),
        function_(call),
        dense_(call.per_score("mask", true)) {
    if (dense_) summarise_dense(workers);
    if ((positions_ || segments_) && std::min(call.queries, call.keys) > kWorthHulls) find_hulls(workers);
  }

  // The most keys that a query can see, as far as the constants tell.
  Index widest() const { return positions_ ? call_.keys : std::min(call_.keys, window_.left + window_.right + 1); }

  // A window is a band of diagonals, unless the positions are arrays.
  Band band_of(Index example) const {
    const auto within = [&](const std::int32_t* lengths, Index axis) {
      return Range{0, lengths ? std::clamp<Index>(lengths[example], 0, axis) : axis};
    };
    const Window window = positions_ ? Window{} : window_of(example);
    const Index offset = offsets_ ? offsets_[example] : 0;
    return {within(query_lengths_, call_.rows_of(example)), within(key_lengths_, call_.keys), offset - window.left,
            offset + window.right, hulls_.empty() ? nullptr : &hulls_[example * ceil_div(call_.queries, kTile)]};
  }

  // For a tile's `queries` and `keys`, both within the lengths. If it is partial, `visible` gets a row for each query.
  Coverage cover(const Band& band, Index example, Index head, Range queries, Range keys, Bits* visible) const {
    if ((band.keys_of(queries) & keys).empty()) return Coverage::kEmpty;
    const Coverage by_function = function_.cover(example, head, queries, keys);
    if (by_function == Coverage::kEmpty) return Coverage::kEmpty;
    const Coverage by_positions = positions_.cover(window_of(example), example, queries, keys);
    const Coverage by_segments = segments_.cover({0, 0}, example, queries, keys);
    const Coverage by_dense = dense_ ? cover_by_dense(example, head, queries, keys) : Coverage::kFull;
    const Coverage by_arrays = std::min({by_function, by_positions, by_segments, by_dense});
    if (by_arrays == Coverage::kEmpty) return Coverage::kEmpty;
    if (by_arrays == Coverage::kFull && band.contains(queries, keys) && keys.size() % kLanes == 0)
      return Coverage::kFull;

    for (Index i = 0; i < queries.size(); ++i) {
      const Index diagonal = queries.begin + i - keys.begin;
      visible[i] = bits_below(std::min(diagonal + band.highest + 1, keys.size())) & ~bits_below(diagonal + band.lowest);
    }
    if (by_positions == Coverage::kPartial) positions_.keep_within(window_of(example), example, queries, keys, visible);
    if (by_segments == Coverage::kPartial) segments_.keep_within({0, 0}, example, queries, keys, visible);
    if (by_function == Coverage::kPartial) function_.keep_allowed(example, head, queries, keys, visible);
    if (by_dense == Coverage::kPartial) {
      const Rows rows = dense_.from(dense_.matrix_of(example, head), queries.begin, keys);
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
      visit(Patch{{example, head, rows, seen}, coverage == Coverage::kFull ? nullptr : visible + first});
    }
  }

 private:
  static_assert(kStrip % kLanes == 0, "a patch's row statistics start at a whole vector");

  // Up to this length, asking every tile costs less than sorting the tokens.
  static constexpr Index kWorthHulls = 16 * kTile;

  void find_hulls(const Workers& workers) {
    const Index tiles = ceil_div(call_.queries, kTile);
    hulls_.assign(call_.batch * tiles, {0, call_.keys});
    constexpr double kCostOfKey = 100;
    workers.run(call_.batch, kCostOfKey * call_.batch * call_.keys, [&](Index example, Scratch&) {
      positions_.narrow(window_of(example), example, &hulls_[example * tiles]);
      segments_.narrow({0, 0}, example, &hulls_[example * tiles]);
    });
  }

  Index side(const char* name) const {
    const double length = call_.number(name, Window::kUnlimited);
    require(length >= 0 && length <= Window::kUnlimited, name, "is out of range");
    return length;
  }

  Window window_of(Index example) const {
    return {lefts_ ? Index{lefts_[example]} : window_.left, rights_ ? Index{rights_[example]} : window_.right};
  }

  // Where the keys share one element, all bits follow it.
  Bits dense_bits(const Rows& rows, Index i) const {
    const Bits bits = nonzero_bytes(rows.row<std::uint8_t>(i), rows.width);
    return dense_.keys == 1 ? -bits : bits;
  }

  // [the mask's matrices][its tiles of queries][its tiles of keys]: a 4096th of a full mask.
  void summarise_dense(const Workers& workers) {
    const PerScore& mask = dense_;
    const Index query_tiles = ceil_div(mask.queries, kTile), key_tiles = ceil_div(mask.keys, kTile);
    const Index strips = mask.matrices() * query_tiles;
    dense_tiles_.resize(strips * key_tiles);
    constexpr double kCostOfByte = 8;
    workers.run(strips, kCostOfByte * mask.matrices() * mask.queries * mask.keys, [&](Index strip, Scratch&) {
      const Range queries = piece(strip % query_tiles, kTile) & Range{0, mask.queries};
      Coverage* summary = &dense_tiles_[strip * key_tiles];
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
    const PerScore& mask = dense_;
    const Index strip =
        mask.matrix_of(example, head) * ceil_div(mask.queries, kTile) + (mask.queries > 1 ? queries.begin / kTile : 0);
    return dense_tiles_[strip * ceil_div(mask.keys, kTile) + (mask.keys > 1 ? keys.begin / kTile : 0)];
  }

  const Call& call_;
  const std::int32_t *const query_lengths_, *const key_lengths_, *const offsets_;
  const std::uint32_t *const lefts_, *const rights_;
  const Window window_;  // Where its sides are constants.
  const TokenMask positions_, segments_;
  const FunctionMask function_;
  const PerScore dense_;
  std::vector<Coverage> dense_tiles_;
  std::vector<Range> hulls_;  // [B][tiles of queries], or none.
};

}  // namespace
}  // namespace jax_attn::cpu
