// Decides which scores are visible. Every mask is implemented here, once, as one 64-bit mask for each row of a tile.
//
// There are three stages, each more expensive than the last. The `Band` of lengths, windows and documents says which
// tiles to visit. Per-tile summaries of the masks that are arrays classify a tile as empty, partial or full. Only
// partial tiles get bit masks, which also trim the work to the keys that some query sees.
#pragma once

#include "cpu/kernels/interpreter.h"
#include "cpu/kernels/token_mask.h"

namespace jax_attn::cpu {
namespace {

// The unit of work of the kernels: the part of a tile that is left after trimming padding and masked keys. Its first
// key is at a multiple of kLanes.
struct Subtile : ScoreRegion {
  // One bit mask for each query, where bit 0 is the tile's first key. Null if nothing needs masking.
  const BitMask* visible;

  Index first_row() const { return queries.begin % kTile; }
  Index first_column() const { return keys.begin % kTile; }
};

// A mask with the lowest `count` bits set.
constexpr BitMask bits_below(Index count) {
  return count <= 0 ? 0 : count >= kTile ? ~BitMask{0} : (BitMask{1} << count) - 1;
}

// Trims a tile's `keys` to the span of the set bits, with the start rounded down to a multiple of kLanes.
Range trim_to_visible(Range keys, BitMask any_visible) {
  if (any_visible == 0) return {};
  return {keys.begin + std::countr_zero(any_visible) / kLanes * kLanes,
          keys.begin + kTile - std::countl_zero(any_visible)};
}

// A user's `mask_mod`. XLA has already classified the tiles, so the program runs only on those that may be partial.
class FunctionMask {
 public:
  explicit FunctionMask(const Call& call)
      : program_(call, "mask_mod", {}),
        tiles_(call.table("mask_mod_tiles")),
        key_tiles_(ceil_div(call.size_of("s"), kTile)) {
    const bool has_all = tiles_.example_starts || tiles_.entries == ceil_div(call.size_of("t"), kTile) * key_tiles_;
    const bool has_tiles = tiles_.dtype == DType::kUInt8 && has_all;
    require(program_ ? has_tiles : !tiles_, "mask_mod_tiles", "does not fit `mask_mod`");
  }

  explicit operator bool() const { return bool(program_); }

  Coverage classify_tile(Index example, Index head, Range queries, Range keys) const {
    if (!program_) return Coverage::kFull;
    const ScoreRegion region = in_arrays(program_.call, {example, head, queries, keys});
    const auto* tiles = tiles_.row<std::uint8_t>(tiles_.row_of(region.example, head));
    // Bit 0: the mask may be true somewhere in the tile. Bit 1: it may be false. In a packed call, a sequence's tile
    // may overlap four of those that XLA has classified.
    int summary = 0;
    for (Index row = region.queries.begin / kTile; row * kTile < region.queries.end; ++row) {
      for (Index column = region.keys.begin / kTile; column * kTile < region.keys.end; ++column)
        summary |= tiles[tiles_.entry_offset(example, row * key_tiles_ + column, 1)];
    }
    return summary == 1 ? Coverage::kFull : summary == 2 ? Coverage::kEmpty : Coverage::kPartial;
  }

  // Clears the bits of `visible` for the scores that the function hides.
  void apply(Index example, Index head, Range queries, Range keys, BitMask* visible) const {
    interpret(program_, {example, head, queries, keys}, {}, [&](Index first, Index rows, const Register& allowed) {
      for (Index i = 0; i < rows; ++i) {
        BitMask bits = 0;
        for (Index j = 0; j < keys.size(); j += kLanes) bits |= lanes_in_range(allowed.at<Ints>(i, j), 1, 1) << j;
        visible[first + i] &= bits;
      }
    });
  }

 private:
  const Program program_;
  const OperandTable tiles_;
  const Index key_tiles_;
};

class Masks {
 public:
  Masks(const Call& call, const Workers& workers)
      : call_(call),
        query_lengths_(call.array<std::int32_t>("query_lengths", "b")),
        key_lengths_(call.array<std::int32_t>("key_lengths", "b")),
        offsets_(call),
        lefts_(call.array<std::uint32_t>("lefts", "b")),
        rights_(call.array<std::uint32_t>("rights", "b")),
        window_{window_side("left"), window_side("right")},
        positions_(call, "query_positions", "key_positions"),
        segments_(call, "query_segments", "key_segments"),
        function_(call),
        dense_(call.score_matrix("mask", true)) {
    if (dense_) summarise_dense(workers);
    if ((positions_ || segments_) && std::min(call.queries, call.keys) > kKeyBoundsThreshold) find_key_bounds(workers);
  }

  // An upper bound on the number of keys that a query sees, from the constant window alone.
  Index max_keys_per_query() const {
    return positions_ ? call_.keys : std::min(call_.keys, window_.left + window_.right + 1);
  }

  bool depends_on_head() const { return function_ || dense_.heads > 1; }

  // The band includes the window, unless positions are given as arrays: then the window does not follow the diagonals.
  Band band_of(Index example) const {
    const auto valid_range = [&](const std::int32_t* lengths, Index axis) {
      return Range{0, lengths ? std::clamp<Index>(lengths[example], 0, axis) : axis};
    };
    const Window window = positions_ ? Window{} : window_of(example);
    if (call_.is_packed() && call_.packed[example].is_padding) return {};
    const Index offset = offsets_[example];
    return {valid_range(query_lengths_, call_.rows_of(example)), valid_range(key_lengths_, call_.keys_of(example)),
            offset - window.left, offset + window.right,
            key_bounds_.empty() ? nullptr : &key_bounds_[example * ceil_div(call_.queries, kTile)]};
  }

  // Classifies the tile of `queries` and `keys`, which must be within the lengths. For a partial tile it also writes
  // one bit mask for each query to `visible`.
  Coverage classify_tile(const Band& band, Index example, Index head, Range queries, Range keys,
                         BitMask* visible) const {
    if ((band.visible_keys(queries) & keys).empty()) return Coverage::kEmpty;
    const Coverage by_function = function_.classify_tile(example, head, queries, keys);
    if (by_function == Coverage::kEmpty) return Coverage::kEmpty;
    const Coverage by_positions = positions_.classify_tile(window_of(example), example, queries, keys);
    const Coverage by_segments = segments_.classify_tile({0, 0}, example, queries, keys);
    const Coverage by_dense = dense_ ? classify_dense_tile(example, head, queries, keys) : Coverage::kFull;
    const Coverage by_arrays = std::min({by_function, by_positions, by_segments, by_dense});
    if (by_arrays == Coverage::kEmpty) return Coverage::kEmpty;
    if (by_arrays == Coverage::kFull && band.contains(queries, keys) && keys.size() % kLanes == 0)
      return Coverage::kFull;

    for (Index i = 0; i < queries.size(); ++i) {
      const Index diagonal = queries.begin + i - keys.begin;
      visible[i] = bits_below(std::min(diagonal + band.max_diagonal + 1, keys.size())) &
                   ~bits_below(diagonal + band.min_diagonal);
    }
    if (by_positions == Coverage::kPartial) positions_.apply(window_of(example), example, queries, keys, visible);
    if (by_segments == Coverage::kPartial) segments_.apply({0, 0}, example, queries, keys, visible);
    if (by_function == Coverage::kPartial) function_.apply(example, head, queries, keys, visible);
    if (by_dense == Coverage::kPartial) {
      const RowView rows = dense_.from(dense_.matrix_of(example, head), queries.begin, keys);
      for (Index i = 0; i < queries.size(); ++i) visible[i] &= dense_bits(rows, i);
    }
    return Coverage::kPartial;
  }

  // Calls `visit` on subtiles that together hold all of the tile's visible scores. An empty tile has no subtiles.
  template <typename Visit>
  void for_each_subtile(const Band& band, Index example, Index head, Range queries, Range keys, Visit visit) const {
    BitMask visible[kTile];
    const Coverage coverage = classify_tile(band, example, head, queries, keys, visible);
    if (coverage == Coverage::kEmpty) return;

    // Each strip of rows is trimmed separately, and adjacent strips with the same keys are merged into one subtile.
    const auto keys_of_strip = [&](Index first) {
      if (coverage == Coverage::kFull) return keys;
      BitMask any_visible = 0;
      for (Index i = first; i < std::min(first + kStrip, queries.size()); ++i) any_visible |= visible[i];
      return trim_to_visible(keys, any_visible);
    };
    for (Index first = 0, end; first < queries.size(); first = end) {
      const Range strip_keys = keys_of_strip(first);
      for (end = first + kStrip; end < queries.size() && keys_of_strip(end) == strip_keys;) end += kStrip;
      if (strip_keys.empty()) continue;
      const Range rows = Range{queries.begin + first, queries.begin + end} & queries;
      visit(Subtile{{example, head, rows, strip_keys}, coverage == Coverage::kFull ? nullptr : visible + first});
    }
  }

 private:
  static_assert(kStrip % kLanes == 0, "a subtile's row statistics start at a whole vector");

  // Up to this length, classifying every tile costs less than sorting the tokens to find `key_bounds_`.
  static constexpr Index kKeyBoundsThreshold = 16 * kTile;

  void find_key_bounds(const Workers& workers) {
    const Index tiles = ceil_div(call_.queries, kTile);
    key_bounds_.assign(call_.batch * tiles, {0, call_.keys});
    constexpr double kCostOfKey = 100;
    workers.run(call_.batch, kCostOfKey * call_.batch * call_.keys, [&](Index example, Scratch&) {
      positions_.narrow_key_bounds(window_of(example), example, &key_bounds_[example * tiles]);
      segments_.narrow_key_bounds({0, 0}, example, &key_bounds_[example * tiles]);
    });
  }

  Index window_side(const char* name) const {
    const double length = call_.constant(name, Window::kUnlimited);
    require(length >= 0 && length <= Window::kUnlimited, name, "is out of range");
    return length;
  }

  Window window_of(Index example) const {
    const Index index = call_.example_index(example);
    return {lefts_ ? Index{lefts_[index]} : window_.left, rights_ ? Index{rights_[index]} : window_.right};
  }

  // Row i of the dense mask as bits. If the mask is broadcast over the keys, its one element sets or clears all bits.
  BitMask dense_bits(const RowView& rows, Index i) const {
    const BitMask bits = nonzero_bytes(rows.row<std::uint8_t>(i), rows.width);
    return dense_.keys == 1 ? -bits : bits;
  }

  // Classifies each tile of the dense mask, into [matrices][query tiles][key tiles]: 1/4096 of the mask's size.
  void summarise_dense(const Workers& workers) {
    const ScoreMatrixView& mask = dense_;
    const Index query_tiles = ceil_div(mask.queries, kTile), key_tiles = ceil_div(mask.keys, kTile);
    const Index strips = mask.matrices() * query_tiles;
    dense_tiles_.resize(strips * key_tiles);
    constexpr double kCostOfByte = 8;
    workers.run(strips, kCostOfByte * mask.matrices() * mask.queries * mask.keys, [&](Index strip, Scratch&) {
      const Range queries = nth_interval(strip % query_tiles, kTile) & Range{0, mask.queries};
      Coverage* summary = &dense_tiles_[strip * key_tiles];
      for (Index query = queries.begin; query < queries.end; ++query) {
        const auto* row = mask.from(strip / query_tiles, query, {}).row<std::uint8_t>(0);
        for (Index tile = 0; tile < key_tiles; ++tile) {
          const Index count = std::min(kTile, mask.keys - tile * kTile);
          const BitMask bits = nonzero_bytes(row + tile * kTile, count);
          const Coverage row_coverage = bits == 0                   ? Coverage::kEmpty
                                        : bits == bits_below(count) ? Coverage::kFull
                                                                    : Coverage::kPartial;
          summary[tile] = query == queries.begin || summary[tile] == row_coverage ? row_coverage : Coverage::kPartial;
        }
      }
    });
  }

  Coverage classify_dense_tile(Index example, Index head, Range queries, Range keys) const {
    const ScoreMatrixView& mask = dense_;
    const Index strip =
        mask.matrix_of(example, head) * ceil_div(mask.queries, kTile) + (mask.queries > 1 ? queries.begin / kTile : 0);
    return dense_tiles_[strip * ceil_div(mask.keys, kTile) + (mask.keys > 1 ? keys.begin / kTile : 0)];
  }

  const Call& call_;
  const std::int32_t *const query_lengths_, *const key_lengths_;
  const QueryOffsets offsets_;
  const std::uint32_t *const lefts_, *const rights_;
  const Window window_;  // The constant sides of the window, used where `lefts_` or `rights_` is null.
  const TokenMask positions_, segments_;
  const FunctionMask function_;
  const ScoreMatrixView dense_;
  std::vector<Coverage> dense_tiles_;
  std::vector<Range> key_bounds_;  // [B][query tiles], or empty. See `Band::key_bounds`.
};

}  // namespace
}  // namespace jax_attn::cpu
