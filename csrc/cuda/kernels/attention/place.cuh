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
  static constexpr unsigned kPacked = Tiles::kPackedHeads;

 public:
  using Scores = F;
  static constexpr bool kTransposed = kRowsAre == RowsAre::kKeys;
  static constexpr int kQueries = kTransposed ? F::kThreadColumns : F::kThreadRows;
  static constexpr int kKeys = kTransposed ? F::kThreadRows : F::kThreadColumns;
  static_assert(kPacked == 1 || !kTransposed);

  // Where the warp's fragment begins.
  DEVICE Place(int first_head, int first_query, int first_key)
      : first_head_(first_head),
        first_query_(first_query + (kTransposed ? lane_column() : lane_row())),
        first_key_(first_key + (kTransposed ? lane_row() : lane_column())) {}

  DEVICE Place moved(int queries, int keys) const {
    Place place = *this;
    place.first_query_ += queries, place.first_key_ += keys;
    return place;
  }

  // A position is a run-time origin plus a constant step. Comparing steps with a precomputed bound takes one
  // instruction for each score.
  DEVICE int query_origin() const { return first_query_ / kPacked; }
  DEVICE int key_origin() const { return first_key_; }
  DEVICE int query_step(int q) const {
    return kTransposed ? F::column_step(q) : (first_query_ % kPacked + F::row_step(q)) / kPacked;
  }
  static DEVICE constexpr int key_step(int k) { return kTransposed ? F::row_step(k) : F::column_step(k); }

  DEVICE int head(int q) const { return first_head_ + (first_query_ + F::row_step(q)) % kPacked; }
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

// What a pair of [batch, length] operands says of a thread's queries and keys, if they are `kWanted`. The compiler does
// not merge repeated loads, so an element-by-element loop reads from here.
template <bool kWanted, class P>
struct PerToken {
  int of_query[P::kQueries], of_key[P::kKeys];

  DEVICE PerToken(const Parameters& p, const int* queries, const int* keys, int example, const P& place) {
    if constexpr (!kWanted) return;
    queries += int64(example) * p.queries, keys += int64(example) * p.keys;
    UNROLLED_FOR (int q = 0; q < P::kQueries; ++q) of_query[q] = place.query_word(queries, q, p.queries);
    UNROLLED_FOR (int k = 0; k < P::kKeys; ++k) of_key[k] = place.key_word(keys, k, p.keys);
  }
};

// By how much `a` is above `b`, or 0. Unsigned, since that holds the distance between any two positions.
DEVICE unsigned excess(int a, int b) { return unsigned(max(a, b)) - unsigned(b); }
DEVICE unsigned distance_between(int a, int b) { return unsigned(max(a, b)) - unsigned(min(a, b)); }
