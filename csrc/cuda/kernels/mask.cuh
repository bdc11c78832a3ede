// Which keys a query sees: for ranges, for whole tiles, and score by score. No other file knows a kind of mask.
#pragma once

#include "place.cuh"

// The values are those of the dense mask's summary, which is the OR of 1 for a True and 2 for a False.
enum class Coverage { kFull = 1, kEmpty = 2, kPartial = 3 };

// The mask of one example.
class Mask {
 public:
  // Whether it takes more than arithmetic to tell that a tile is empty.
  static constexpr bool kIsData = Options::kSegments || Options::Mask::kPresent;

  const int query_length, key_length;

  DEVICE Mask(const Parameters& p, int example)
      : query_length(Options::kQueryLengths ? p.query_lengths[example] : p.queries),
        key_length(Options::kKeyLengths ? p.key_lengths[example] : p.keys),
        p_(p),
        example_(example),
        lowest_(diagonal(p, example, -p.left)),
        highest_(diagonal(p, example, p.right)),
        dense_(p.mask, p.mask_examples, example) {}

  // The keys that any of these queries may see, going by the lengths and the band; and the converse.
  DEVICE Range keys_seen_by(Range queries) const {
    queries = queries.below(query_length);
    if (queries.empty()) return {0, 0};
    return {Options::kLeft ? max(queries.begin + lowest_, 0) : 0,
            Options::kRight ? min(queries.end + highest_, key_length) : key_length};
  }

  DEVICE Range queries_seeing(Range keys) const {
    keys = keys.below(key_length);
    if (keys.empty()) return {0, 0};
    return {Options::kRight ? max(keys.begin - highest_, 0) : 0,
            Options::kLeft ? min(keys.end - lowest_, query_length) : query_length};
  }

  // Whether the lengths or the band hide any of these scores. Kernels discard the rows beyond the query length by
  // themselves, so those count only when there is a bias, which must not be read there.
  DEVICE bool cuts(Range queries, Range keys) const {
    return keys.end > key_length || (Options::Bias::kPresent && queries.end > query_length) ||
           (Options::kLeft && keys.begin - (queries.end - 1) < lowest_) ||
           (Options::kRight && keys.end - 1 - queries.begin > highest_);
  }

  // What the segment ids and the dense mask leave of a tile, from summaries that XLA has made for this tile size.
  DEVICE Coverage coverage_by_data(int head, int query_tile, int key_tile) const {
    Coverage coverage = Coverage::kFull;
    if constexpr (Options::Mask::kPresent) {
      const auto& tiles = p_.mask_tiles;
      coverage = Coverage(tiles.data[p_.mask_examples[example_] * tiles.batch + head / Tiles::kFold * tiles.head +
                                     query_tile * tiles.row + key_tile * tiles.column]);
    }
    if constexpr (Options::kSegments) {
      const int2 queries = id_span(p_.query_spans, query_tile), keys = id_span(p_.key_spans, key_tile);
      if (queries.y < keys.x || keys.y < queries.x) return Coverage::kEmpty;
      const bool one_segment = queries.x == keys.y && queries.y == keys.x;
      if (!one_segment && coverage == Coverage::kFull) return Coverage::kPartial;
    }
    return coverage;
  }

  // Sets hidden scores to -inf. By selection, never by addition: they may be NaN.
  template <class P>
  DEVICE void apply(typename P::Scores& scores, const P& place) const {
    const int diagonal = place.key_origin() - place.query_origin();
    const int lowest = lowest_ - diagonal, highest = highest_ - diagonal;
    const int* query_ids = p_.query_segments + int64(example_) * p_.queries;
    const int* key_ids = p_.key_segments + int64(example_) * p_.keys;

    P::for_each([&](int q, int k) {
      const int distance = P::key_step(k) - place.query_step(q);
      bool visible = place.key_below(k, key_length);
      if constexpr (Options::Bias::kPresent) visible &= place.query_below(q, query_length);
      if constexpr (Options::kLeft) visible &= distance >= lowest;
      if constexpr (Options::kRight) visible &= distance <= highest;
      if constexpr (Options::kSegments) {
        visible &= place.query_word(query_ids, q, query_length) == place.key_word(key_ids, k, key_length);
      }
      if constexpr (Options::Mask::kPresent) visible &= dense_.read<true>(place, q, k, query_length, key_length) != 0;
      P::at(scores, q, k) = visible ? P::at(scores, q, k) : -kInfinity;
    });
  }

 private:
  // The value of key - query at `reach` from the query's own position. Beyond the clamp, all values mean the same.
  static DEVICE int diagonal(const Parameters& p, int example, int64 reach) {
    const int64 offset = Options::kOffsets ? p.offsets[example] : 0;
    return min(max(offset + reach, -int64(p.queries)), int64(p.keys));
  }

  // The least and the greatest segment id in a tile.
  template <class Spans>
  DEVICE int2 id_span(const Spans& spans, int tile) const {
    return reinterpret_cast<const int2*>(spans.data + example_ * spans.batch)[tile];
  }

  const Parameters& p_;
  const int example_;
  const int lowest_, highest_;  // The band: lowest <= key - query <= highest.
  const PerScore<bool, Options::Mask> dense_;
};
