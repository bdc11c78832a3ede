// Which scores a thread holds. Masks and score changes are written against this, and so serve every kernel, whether
// it holds the scores or their transpose.
#pragma once

#include "attention/arrays.cuh"
#include "tile/fragment.cuh"

enum class RowsAre { kQueries, kKeys };

// A thread holds kQueries x kKeys scores, which `for_each` numbers (q, k).
//
// Pack-GQA: short queries put several heads in the rows. Row i is then query i / kPacked of head i % kPacked.
template <RowsAre kRowsAre, class F>
class Place {
  static constexpr bool kTransposed = kRowsAre == RowsAre::kKeys;
  static constexpr int kPacked = Tiles::kPackedHeads;
  static_assert(kPacked == 1 || !kTransposed);

 public:
  using Scores = F;
  static constexpr int kQueries = kTransposed ? F::kThreadColumns : F::kThreadRows;
  static constexpr int kKeys = kTransposed ? F::kThreadRows : F::kThreadColumns;
  static constexpr bool kKeysComeInPairs = !kTransposed;

  // Where the warp's fragment begins.
  DEVICE Place(int first_head, int first_query, int first_key)
      : first_head_(first_head),
        first_query_(first_query + (kTransposed ? lane_column() : lane_row())),
        first_key_(first_key + (kTransposed ? lane_row() : lane_column())) {}

  // A position is a run-time origin plus a constant step. Comparing steps with a precomputed bound takes one
  // instruction for each score.
  DEVICE int query_origin() const { return kPacked == 1 ? first_query_ : 0; }
  DEVICE int key_origin() const { return first_key_; }
  DEVICE int query_step(int q) const {
    if constexpr (kPacked > 1) return unsigned(first_query_ + F::row_step(q)) / kPacked;
    return kTransposed ? F::column_step(q) : F::row_step(q);
  }
  static DEVICE constexpr int key_step(int k) { return kTransposed ? F::row_step(k) : F::column_step(k); }

  DEVICE int head(int q) const { return first_head_ + unsigned(first_query_ + F::row_step(q)) % kPacked; }
  DEVICE int query(int q) const { return query_origin() + query_step(q); }
  DEVICE bool query_below(int q, int limit) const { return query_step(q) < limit - query_origin(); }
  DEVICE bool key_below(int k, int limit) const { return key_step(k) < limit - key_origin(); }

  static DEVICE float& at(F& fragment, int q, int k) { return kTransposed ? fragment.at(k, q) : fragment.at(q, k); }

  template <class Visit>
  static DEVICE void for_each(Visit visit) {
    F::for_each([&](int r, int c) { visit(kTransposed ? c : r, kTransposed ? r : c); });
  }

  // The 32-bit word of query q or key k in an array of `length` of them; 0 beyond its end.
  template <class T>
  DEVICE unsigned query_word(const T* words, int q, int length) const {
    return load_if<4>(query_below(q, length), words + query_origin() + query_step(q));
  }
  template <class T>
  DEVICE unsigned key_word(const T* words, int k, int length) const {
    return load_if<4>(key_below(k, length), words + key_origin() + key_step(k));
  }

 private:
  int first_head_, first_query_, first_key_;
};

// The positions of a thread's queries and keys, where the call gives them as arrays.
template <class P>
struct Positions {
  int of_query[P::kQueries], of_key[P::kKeys];

  DEVICE Positions(const Parameters& p, int example, const P& place) {
    if constexpr (!Options::kPositions) return;
    const int* queries = p.query_positions + int64(example) * p.queries;
    const int* keys = p.key_positions + int64(example) * p.keys;
    UNROLLED_FOR (int q = 0; q < P::kQueries; ++q) of_query[q] = place.query_word(queries, q, p.queries);
    UNROLLED_FOR (int k = 0; k < P::kKeys; ++k) of_key[k] = place.key_word(keys, k, p.keys);
  }
};

// By how much `a` is above `b`, or 0. Unsigned, since that holds the distance between any two positions.
DEVICE unsigned excess(int a, int b) { return unsigned(max(a, b)) - unsigned(b); }
DEVICE unsigned distance_between(int a, int b) { return unsigned(max(a, b)) - unsigned(min(a, b)); }

// One example's bias or dense mask: an entry for each score, perhaps shared along some axes. `Shape` says along which,
// and whether rows are aligned well enough to read two entries at once.
template <class T, class Shape>
class PerScore {
 public:
  template <class Array>
  DEVICE PerScore(const Array& array, const int* example_of, int example)
      : data_(Shape::kPresent ? array.data + example_of[example] * array.batch : nullptr),
        head_stride_(array.head),
        query_stride_(Shape::kPerQuery ? array.row : 0) {}

  // The entry's bits. An edge tile may reach beyond the array, so there only entries within the lengths are read.
  template <bool kEdge, class P>
  DEVICE unsigned read(const P& place, int q, int k, int query_length, int key_length) const {
    constexpr int kCount = Shape::kPaired && P::kKeysComeInPairs ? 2 : 1;
    const int first = k - k % kCount;
    const T* entry = data_ + place.head(q) * head_stride_ + place.query(q) * query_stride_;
    if constexpr (Shape::kPerKey) entry = entry + place.key_origin() + P::key_step(first);
    const bool wanted = !kEdge || ((!Shape::kPerQuery || place.query_below(q, query_length)) &&
                                   (!Shape::kPerKey || place.key_below(first, key_length)));
    const auto bits = load_if<kCount * sizeof(T)>(wanted, entry) >> (k % kCount * 8 * sizeof(T));
    return bits & (~0u >> (32 - 8 * sizeof(T)));
  }

 private:
  const T* data_;
  int64 head_stride_, query_stride_;
};
