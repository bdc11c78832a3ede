// Which keys a query sees: for ranges, for whole tiles, and score by score. No other file knows a kind of mask.
#pragma once

#include "attention/function.cuh"
#include "attention/per_score.cuh"

// The values are those of XLA's summaries, which are the OR of 1 for a True and 2 for a False.
enum class Coverage { kFull = 1, kEmpty = 2, kPartial = 3 };

// The mask of one example.
class Mask {
  // A window is a band of diagonals, unless the positions are arrays.
  static constexpr bool kBandLeft = Options::kLeft && !Options::kPositions;
  static constexpr bool kBandRight = Options::kRight && !Options::kPositions;
  static constexpr bool kWindowByPositions = Options::kPositions && (Options::kLeft || Options::kRight);

  // Kernels discard the rows beyond the query length by themselves. But a bias must not be read there, and a function
  // may make NaN there.
  static constexpr bool kHidesRows = Options::kBias || Options::kScoreMod;

 public:
  // Whether it takes more than arithmetic to tell that a tile is empty, and so whether `coverage_by_data` is asked.
  static constexpr bool kIsData = Options::kSegments || Options::kDenseMask || Options::kMaskMod || kWindowByPositions;

  const int query_length, key_length;

  DEVICE Mask(const Parameters& p, int example)
      : query_length(Options::kQueryLengths ? p.query_lengths[example] : p.queries),
        key_length(Options::kKeyLengths ? p.key_lengths[example] : p.keys),
        p_(p),
        example_(example),
        left_(Options::kTracedLeft ? p.lefts[example] : p.left),
        right_(Options::kTracedRight ? p.rights[example] : p.right),
        lowest_(diagonal(p, example, -int64(left_))),
        highest_(diagonal(p, example, right_)),
        dense_example_(Options::kDenseMask ? p.mask_examples[example] : 0) {}

  // The keys that any of these queries may see, going by the lengths and the band; and the converse.
  DEVICE Range keys_seen_by(Range queries) const {
    queries = queries.below(query_length);
    if (queries.empty()) return {0, 0};
    return {kBandLeft ? max(queries.begin + lowest_, 0) : 0,
            kBandRight ? min(queries.end + highest_, key_length) : key_length};
  }

  DEVICE Range queries_seeing(Range keys) const {
    keys = keys.below(key_length);
    if (keys.empty()) return {0, 0};
    return {kBandRight ? max(keys.begin - highest_, 0) : 0,
            kBandLeft ? min(keys.end - lowest_, query_length) : query_length};
  }

  // Whether the lengths or the band hide any of these scores.
  DEVICE bool cuts(Range queries, Range keys) const {
    return keys.end > key_length || (kHidesRows && queries.end > query_length) ||
           (kBandLeft && keys.begin - (queries.end - 1) < lowest_) ||
           (kBandRight && keys.end - 1 - queries.begin > highest_);
  }

  // What the masks that are arrays leave of a tile, from summaries that XLA has made for this tile size.
  DEVICE Coverage coverage_by_data(int head, int query_tile, int key_tile) const {
    auto look_up = [&](const auto& tiles, int example, int first_tile = 0) {
      return Coverage(tiles.data[example * tiles.batch + head / Tiles::kPackedHeads * tiles.head +
                                 (first_tile + query_tile) * tiles.row + key_tile * tiles.column]);
    };
    Coverage coverage = Coverage::kFull;
    if constexpr (Options::kDenseMask) coverage = look_up(p_.mask_tiles, dense_example_);
    if constexpr (Options::kMaskMod) {
      const int first_tile = Options::Storage::kRagged ? p_.mask_mod_first_tiles[example_] : 0;
      const Coverage by_function = look_up(p_.mask_mod_tiles, example_, first_tile);
      if (by_function == Coverage::kEmpty || coverage == Coverage::kFull) coverage = by_function;
    }
    if constexpr (Options::kSegments) {
      const int2 queries = span(p_.query_segments_spans, query_tile), keys = span(p_.key_segments_spans, key_tile);
      if (queries.y < keys.x || keys.y < queries.x) return Coverage::kEmpty;
      const bool one_segment = queries.x == keys.y && queries.y == keys.x;
      if (!one_segment && coverage == Coverage::kFull) coverage = Coverage::kPartial;
    }
    if constexpr (kWindowByPositions) {
      const int2 queries = span(p_.query_positions_spans, query_tile), keys = span(p_.key_positions_spans, key_tile);
      if (!within_left(queries.x, keys.y) || !within_right(queries.y, keys.x)) return Coverage::kEmpty;
      const bool all_within = within_left(queries.y, keys.x) && within_right(queries.x, keys.y);
      if (!all_within && coverage == Coverage::kFull) coverage = Coverage::kPartial;
    }
    return coverage;
  }

  // These two run only on a tile that `cuts` or `coverage_by_data` has marked.
  template <class P>
  DEVICE void start_loads(MaskBits<P>& bits, const P& place) const {
    if constexpr (Options::kDenseMask) bits.start(p_, p_.mask.data + dense_example_ * p_.mask.batch, place);
  }

  // Sets hidden scores to -inf. By selection, never by addition: they may be NaN.
  template <class P>
  DEVICE void apply(typename P::Scores& scores, const P& place, const MaskBits<P>& loading) const {
    const int diagonal = place.key_origin() - place.query_origin();
    const int lowest = lowest_ - diagonal, highest = highest_ - diagonal;
    const PerToken<Options::kSegments, P> ids(p_, p_.query_segments, p_.key_segments, example_, place);
    const PerToken<kWindowByPositions, P> at(p_, p_.query_positions, p_.key_positions, example_, place);
    const MaskBits<P> dense = loading.landed();

    P::for_each([&](int q, int k) {
      const int distance = P::key_step(k) - place.query_step(q);
      bool visible = place.key_below(k, key_length);
      if constexpr (kHidesRows) visible &= place.query_below(q, query_length);
      if constexpr (kBandLeft) visible &= distance >= lowest;
      if constexpr (kBandRight) visible &= distance <= highest;
      if constexpr (kWindowByPositions) {
        visible &= within_left(at.of_query[q], at.of_key[k]) & within_right(at.of_query[q], at.of_key[k]);
      }
      if constexpr (Options::kSegments) visible &= ids.of_query[q] == ids.of_key[k];
      if constexpr (Options::kDenseMask) visible &= dense.at(q, k);
      if constexpr (Options::kMaskMod) visible &= mask_mod(p_, At<P>{example_, place, q, k});
      P::at(scores, q, k) = visible ? P::at(scores, q, k) : -kInfinity;
    });
  }

 private:
  // The value of key - query at `reach` from the query's own position. Beyond the clamp, all values mean the same.
  static DEVICE int diagonal(const Parameters& p, int example, int64 reach) {
    const int64 offset = Options::kOffsets ? p.offsets[example] : 0;
    return min(max(offset + reach, -int64(p.queries)), int64(p.keys));
  }

  DEVICE bool within_left(int query, int key) const { return !Options::kLeft || excess(query, key) <= left_; }
  DEVICE bool within_right(int query, int key) const { return !Options::kRight || excess(key, query) <= right_; }

  // The least and the greatest value in a tile.
  template <class Spans>
  DEVICE int2 span(const Spans& spans, int tile) const {
    return reinterpret_cast<const int2*>(spans.data + example_ * spans.batch)[tile];
  }

  const Parameters& p_;
  const int example_;
  const unsigned left_, right_;
  const int lowest_, highest_;  // The band: lowest <= key - query <= highest.
  const int dense_example_;
};
