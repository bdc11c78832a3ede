// All masking: the range of visible keys or queries, the classification of whole tiles, and the elementwise mask.
// Kernels depend on the kinds of mask only through this file.
#pragma once

#include "attention/bias_and_mask_loads.cuh"
#include "attention/mask_summaries.cuh"
#include "attention/mod_interface.cuh"

// The keys that one query sees, in a call whose only masks are the lengths, the band and the segments.
struct VisibleKeys {
  Range range;
  const int* key_segments;
  int segment;

  DEVICE bool contains(int64 key) const {
    const bool in_range = key >= range.begin && key < range.end;
    if constexpr (!Options::kSegments) return in_range;
    return in_range & (int(predicated_load<4>(in_range, key_segments + key)) == segment);
  }
};

// Sets a tile's scores to -inf, except in the columns whose bits are set in `visible`.
template <class Coords>
DEVICE void mask_columns(typename Coords::Scores& scores, const Coords& coords, unsigned visible) {
  visible >>= unsigned(coords.key_origin()) % Tiles::kKeys;
  Coords::for_each([&](int q, int k) {
    if (!(visible >> Coords::relative_key(k) & 1)) Coords::at(scores, q, k) = -kInfinity;
  });
}

// The mask of one example.
class Mask {
  // A causal mask or a window is a band of diagonals, unless the call has arrays of positions.
  static constexpr bool kHasLeftBound = Options::kLeft && !Options::kPositions;
  static constexpr bool kHasRightBound = Options::kRight && !Options::kPositions;
  static constexpr bool kWindowByPositions = Options::kPositions && (Options::kLeft || Options::kRight);

  // Rows beyond the query length normally need no masking, since the kernels discard them. But a bias must not be read
  // there, and a score_mod may produce NaN there.
  static constexpr bool kMasksPaddedQueries = Options::kBias || Options::kScoreMod;

 public:
  // Whether classifying a tile takes a lookup in memory, by `look_up_coverage`, besides arithmetic on its indices.
  static constexpr bool kIsDataDependent =
      Options::kSegments || Options::kDenseMask || Options::kMaskMod || kWindowByPositions;

  const int query_length, key_length;

  DEVICE Mask(const Parameters& p, int example)
      : query_length(Options::kQueryLengths ? p.query_lengths[example] : p.queries),
        key_length(Options::kKeyLengths ? p.key_lengths[example] : p.keys),
        p_(p),
        example_(example),
        left_(Options::kTracedLeft ? p.lefts[example] : p.left),
        right_(Options::kTracedRight ? p.rights[example] : p.right),
        min_diagonal_(diagonal_at(p, example, -int64(left_))),
        max_diagonal_(diagonal_at(p, example, right_)),
        dense_example_(Options::kDenseMask ? p.mask_examples[example] : 0) {}

  // The range of keys that any of these queries may see, considering only the lengths and the band.
  DEVICE Range keys_seen_by(Range queries) const {
    queries = queries.clamp_end(query_length);
    if (queries.empty()) return {0, 0};
    return {kHasLeftBound ? max(queries.begin + min_diagonal_, 0) : 0,
            kHasRightBound ? min(queries.end + max_diagonal_, key_length) : key_length};
  }

  DEVICE VisibleKeys for_query(int query) const {
    const int* query_segments = p_.query_segments + int64(example_) * p_.queries;
    return {keys_seen_by({query, query + 1}), p_.key_segments + int64(example_) * p_.keys,
            Options::kSegments ? query_segments[query] : 0};
  }

  // The range of queries that may see any of these keys, considering only the lengths and the band.
  DEVICE Range queries_seeing(Range keys) const {
    keys = keys.clamp_end(key_length);
    if (keys.empty()) return {0, 0};
    return {kHasRightBound ? max(keys.begin - max_diagonal_, 0) : 0,
            kHasLeftBound ? min(keys.end - min_diagonal_, query_length) : query_length};
  }

  // The key tiles that may share a segment with a query tile or, with `of_key_tile`, the query tiles that may share one
  // with a key tile. `look_up_coverage` finds all others empty.
  DEVICE Range tiles_sharing_segments(int tile, bool of_key_tile) const {
    const auto& ranges = p_.segment_tile_ranges;
    if (!ranges.data) return {0, 0x7FFFFFFF};
    const int2 range = look_up_pair(ranges, example_, of_key_tile ? int(ranges.first_key_tile) + tile : tile);
    return {range.x, range.y};
  }

  // Whether the lengths or the band hide any of these scores.
  DEVICE bool needs_masking(Range queries, Range keys) const {
    return keys.end > key_length || (kMasksPaddedQueries && queries.end > query_length) ||
           (kHasLeftBound && keys.begin - (queries.end - 1) < min_diagonal_) ||
           (kHasRightBound && keys.end - 1 - queries.begin > max_diagonal_);
  }

  // Classifies a tile by the data-dependent masks, from their summaries for this tile size.
  DEVICE Coverage look_up_coverage(int head, int query_tile, int key_tile) const {
    auto look_up = [&](const auto& tiles, int example, int first_tile = 0) {
      return Coverage(tiles.data[example * tiles.batch + head / Tiles::kPackedHeads * tiles.head +
                                 (first_tile + query_tile) * tiles.row + key_tile * tiles.column]);
    };
    auto of_queries = [&](const int* tokens, const auto& summaries) {
      return tile_min_max<kPositionsPerTile>(tokens, summaries, example_, p_.queries, query_tile);
    };
    auto of_keys = [&](const int* tokens, const auto& summaries) {
      return tile_min_max<Tiles::kKeys>(tokens, summaries, example_, p_.keys, key_tile);
    };
    Coverage coverage = Coverage::kFull;
    if constexpr (Options::kDenseMask && Tiles::kSummarisesMasks) {
      coverage = summarise_dense_mask(p_, dense_words(), head, query_tile, key_tile);
    } else if constexpr (Options::kDenseMask) {
      coverage = look_up(p_.mask_tiles, dense_example_);
    }
    if constexpr (Options::kMaskMod) {
      const int first_tile = Options::Storage::kRagged ? p_.mask_mod_first_tiles[example_] : 0;
      const Coverage by_mask_mod = look_up(p_.mask_mod_tiles, example_, first_tile);
      if (by_mask_mod == Coverage::kEmpty || coverage == Coverage::kFull) coverage = by_mask_mod;
    }
    if constexpr (Options::kSegments) {
      const int2 queries = of_queries(p_.query_segments, p_.query_segments_min_max);
      const int2 keys = of_keys(p_.key_segments, p_.key_segments_min_max);
      if (queries.y < keys.x || keys.y < queries.x) return Coverage::kEmpty;
      const bool one_segment = queries.x == keys.y && queries.y == keys.x;
      if (!one_segment && coverage == Coverage::kFull) coverage = Coverage::kPartial;
    }
    if constexpr (kWindowByPositions) {
      const int2 queries = of_queries(p_.query_positions, p_.query_positions_min_max);
      const int2 keys = of_keys(p_.key_positions, p_.key_positions_min_max);
      if (!within_left(queries.x, keys.y) || !within_right(queries.y, keys.x)) return Coverage::kEmpty;
      const bool all_within = within_left(queries.y, keys.x) && within_right(queries.x, keys.y);
      if (!all_within && coverage == Coverage::kFull) coverage = Coverage::kPartial;
    }
    return coverage;
  }

  // Starts to load the dense mask's bits. Like `apply`, it runs only on edge tiles: those for which `needs_masking`
  // holds or `look_up_coverage` returns kPartial.
  template <class Coords>
  DEVICE void start_loads(MaskBits<Coords>& bits, const Coords& coords) const {
    if constexpr (Options::kDenseMask) bits.start_load(p_, dense_words(), coords);
  }

  // Sets masked scores to -inf. It selects instead of adding -inf, because a masked score may be NaN.
  template <class Coords>
  DEVICE void apply(typename Coords::Scores& scores, const Coords& coords, const MaskBits<Coords>& loaded_bits) const {
    const int diagonal = coords.key_origin() - coords.query_origin();
    const int min_distance = min_diagonal_ - diagonal, max_distance = max_diagonal_ - diagonal;
    const TokenValues<Options::kSegments, Coords> ids(p_, p_.query_segments, p_.key_segments, example_, coords);
    const TokenValues<kWindowByPositions, Coords> positions(p_, p_.query_positions, p_.key_positions, example_, coords);
    const MaskBits<Coords> dense = loaded_bits.finish_load();

    Coords::for_each([&](int q, int k) {
      const int distance = Coords::relative_key(k) - coords.relative_query(q);
      bool visible = coords.key_below(k, key_length);
      if constexpr (kMasksPaddedQueries) visible &= coords.query_below(q, query_length);
      if constexpr (kHasLeftBound) visible &= distance >= min_distance;
      if constexpr (kHasRightBound) visible &= distance <= max_distance;
      if constexpr (kWindowByPositions) {
        visible &= within_left(positions.per_query[q], positions.per_key[k]) &
                   within_right(positions.per_query[q], positions.per_key[k]);
      }
      if constexpr (Options::kSegments) visible &= ids.per_query[q] == ids.per_key[k];
      if constexpr (Options::kDenseMask) visible &= dense.at(q, k);
      if constexpr (Options::kMaskMod) visible &= mask_mod(p_, ModContext<Coords>{example_, coords, q, k});
      Coords::at(scores, q, k) = visible ? Coords::at(scores, q, k) : -kInfinity;
    });
  }

 private:
  // The diagonal, key index - query index, of the key that is `distance` positions after a query's own position. It is
  // clamped to the score matrix, which changes no comparison and makes it fit an int.
  static DEVICE int diagonal_at(const Parameters& p, int example, int64 distance) {
    const int64 offset = Options::kOffsets ? p.offsets[example] : 0;
    return min(max(offset + distance, -int64(p.queries)), int64(p.keys));
  }

  DEVICE bool within_left(int query, int key) const { return !Options::kLeft || saturating_sub(query, key) <= left_; }
  DEVICE bool within_right(int query, int key) const {
    return !Options::kRight || saturating_sub(key, query) <= right_;
  }

  DEVICE const unsigned* dense_words() const { return p_.mask.data + dense_example_ * p_.mask.batch; }

  const Parameters& p_;
  const int example_;
  const unsigned left_, right_;
  const int min_diagonal_, max_diagonal_;  // The band: min_diagonal_ <= key - query <= max_diagonal_.
  const int dense_example_;
};
