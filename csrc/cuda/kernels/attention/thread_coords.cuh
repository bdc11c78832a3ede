// Maps a thread's score registers to their heads, queries and keys. Masks and score transforms are written against
// this, so the same code serves kernels that hold S and kernels that hold its transpose.
#pragma once

#include "attention/addressing.cuh"
#include "tile/fragment.cuh"

enum class RowAxis { kQueries, kKeys };

// The coordinates of a thread's kQueries x kKeys scores, which `for_each` enumerates as (q, k).
//
// With pack-GQA, the rows interleave several heads: row i is query i / kPacked of head i % kPacked.
template <RowAxis kRowAxis, class Frag>
class ThreadCoords {
  static constexpr unsigned kPacked = Tiles::kPackedHeads;

 public:
  using Scores = Frag;
  static constexpr bool kTransposed = kRowAxis == RowAxis::kKeys;
  static constexpr int kQueries = kTransposed ? Frag::kThreadColumns : Frag::kThreadRows;
  static constexpr int kKeys = kTransposed ? Frag::kThreadRows : Frag::kThreadColumns;
  static_assert(kPacked == 1 || !kTransposed);

  // The arguments are the coordinates of the first score in the warp's fragment.
  DEVICE ThreadCoords(int first_head, int first_query, int first_key)
      : first_head_(first_head),
        first_query_(first_query + (kTransposed ? lane_column() : lane_row())),
        first_key_(first_key + (kTransposed ? lane_row() : lane_column())) {}

  DEVICE ThreadCoords offset_by(int queries, int keys) const {
    ThreadCoords coords = *this;
    coords.first_query_ += queries, coords.first_key_ += keys;
    return coords;
  }

  // An index is a run-time origin plus a relative part, which is usually a compile-time constant. Comparing the
  // relative part with a precomputed bound takes one instruction for each score.
  DEVICE int query_origin() const { return first_query_ / kPacked; }
  DEVICE int key_origin() const { return first_key_; }
  DEVICE int relative_query(int q) const {
    return kTransposed ? Frag::column_offset(q) : (first_query_ % kPacked + Frag::row_offset(q)) / kPacked;
  }
  static DEVICE constexpr int relative_key(int k) { return kTransposed ? Frag::row_offset(k) : Frag::column_offset(k); }

  DEVICE int head(int q) const { return first_head_ + (first_query_ + Frag::row_offset(q)) % kPacked; }
  DEVICE int query(int q) const { return query_origin() + relative_query(q); }
  DEVICE bool query_below(int q, int limit) const { return relative_query(q) < limit - query_origin(); }
  DEVICE bool key_below(int k, int limit) const { return relative_key(k) < limit - key_origin(); }

  static DEVICE float& at(Frag& fragment, int q, int k) { return kTransposed ? fragment.at(k, q) : fragment.at(q, k); }

  template <class Body>
  static DEVICE void for_each(Body body) {
    Frag::for_each([&](int r, int c) { body(kTransposed ? c : r, kTransposed ? r : c); });
  }

  // Loads the 32-bit entry of query q, or of key k, from an array of `length` entries. Beyond the array it returns 0.
  template <class T>
  DEVICE unsigned load_query_word(const T* words, int q, int length) const {
    return predicated_load<4>(query_below(q, length), words + query_origin() + relative_query(q));
  }
  template <class T>
  DEVICE unsigned load_key_word(const T* words, int k, int length) const {
    return predicated_load<4>(key_below(k, length), words + key_origin() + relative_key(k));
  }

 private:
  int first_head_, first_query_, first_key_;
};

// The entries for a thread's queries and keys of two [batch, length] operands, such as segment ids or positions. They
// are loaded once, if kEnabled, because the compiler would not merge the repeated loads of an elementwise loop.
template <bool kEnabled, class Coords>
struct TokenValues {
  int per_query[Coords::kQueries], per_key[Coords::kKeys];

  DEVICE TokenValues(const Parameters& p, const int* queries, const int* keys, int example, const Coords& coords) {
    if constexpr (!kEnabled) return;
    queries += int64(example) * p.queries, keys += int64(example) * p.keys;
    UNROLLED_FOR (int q = 0; q < Coords::kQueries; ++q) per_query[q] = coords.load_query_word(queries, q, p.queries);
    UNROLLED_FOR (int k = 0; k < Coords::kKeys; ++k) per_key[k] = coords.load_key_word(keys, k, p.keys);
  }
};

// max(a - b, 0). The result is unsigned, so that it cannot overflow for any two int32 positions.
DEVICE unsigned saturating_sub(int a, int b) { return unsigned(max(a, b)) - unsigned(b); }
DEVICE unsigned distance_between(int a, int b) { return unsigned(max(a, b)) - unsigned(min(a, b)); }
