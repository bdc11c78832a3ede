// The gradients of what a `score_mod` reads. Any block may add to any entry, and does so atomically.
//
// An entry has several copies where there are few entries, so that threads do not queue at one address. XLA adds them.
//
// With `reproducible`, a copy is kBins integers, whose sums do not depend on their order. Each takes the mantissas of
// the floats with eight of the exponents, exactly, and has room for 2^32 of them. The last counts infinities and NaN.
#pragma once

#include "attention/function.cuh"

constexpr int kBins = Options::kReproducible ? 33 : 1;

// `gradient` is [batch][head][entry][bin][copy].
template <class Gradient>
DEVICE void add_to_entry(const Gradient& gradient, int example, int head, unsigned entry, float amount) {
  if (amount == 0) return;
  const unsigned copies = gradient.copies, copy = (blockIdx.x * Tiles::kThreads + threadIdx.x) & (copies - 1);
  auto at = [&](int bin) {
    return example * gradient.batch + head * gradient.head + (int64(entry) * kBins + bin) * copies + copy;
  };
  if constexpr (Options::kReproducible) {
    const unsigned bits = __float_as_uint(amount), exponent = bits >> 23 & 255;
    const int64 size = exponent == 0 ? 0 : int64(bits & 0x7FFFFF | 0x800000) << exponent % 8;
    int64* sums = reinterpret_cast<int64*>(gradient.data);
    if (exponent == 255) return add_one(sums + at(kBins - 1), 1);
    add_one(sums + at(exponent / 8), amount < 0 ? -size : size);
  } else {
    add_one(reinterpret_cast<float*>(gradient.data) + at(0), amount);
  }
}

// What one score adds to a table.
struct Addition {
  float amount;
  int entry;
};

// A block's tile of scores, and the ways to add what `term(at, score, cotangent)` makes of each. All threads call them.
//
// The amounts of a query, a key or a diagonal meet in shared memory, where one thread sums each such line.
template <class P>
class LearnedSums {
  using Scores = typename P::Scores;
  static constexpr int kPitch = Tiles::kKeys + 1;  // Odd, so that no direction has bank conflicts.

 public:
  static constexpr int kSharedBytes = Tiles::kQueries * kPitch * sizeof(float);

  const unsigned shared;
  const int example, head, first_query, first_key;
  const P place;
  Scores scores, cotangents;

  template <class Gradient, class Term>
  DEVICE void add_per_head(const Gradient& gradient, Term term) {
    float sum = 0;
    P::for_each([&](int q, int k) { sum += of(term, q, k); });
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (lane_index() == 0) add_to_entry(gradient, example, head, 0, sum);
  }

  template <class Gradient, class Term>
  DEVICE void add_per_query(const Gradient& gradient, Term term) {
    add_lines<Tiles::kQueries, Tiles::kKeys>(gradient, first_query, term,
                                             [](int line, int i) { return int2{line, i}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_per_key(const Gradient& gradient, Term term) {
    add_lines<Tiles::kKeys, Tiles::kQueries>(gradient, first_key, term, [](int line, int i) { return int2{i, line}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_per_diagonal(const Gradient& gradient, Term term) {
    constexpr int kLastRow = Tiles::kQueries - 1;
    const int first = gradient.main_diagonal + first_key - first_query - kLastRow;
    add_lines<kLastRow + Tiles::kKeys, Tiles::kQueries>(gradient, first, term,
                                                        [](int line, int i) { return int2{i, line - kLastRow + i}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_entry(const Gradient& gradient, Term term) {
    P::for_each([&](int q, int k) {
      const Addition addition = of(term, q, k);
      add_to_entry(gradient, example, head, min(unsigned(addition.entry), unsigned(gradient.last)), addition.amount);
    });
  }

 private:
  template <class Term>
  DEVICE auto of(Term term, int q, int k) {
    return term(At<P>{example, place, q, k}, P::at(scores, q, k), P::at(cotangents, q, k));
  }

  DEVICE unsigned address(int row, int column) const { return shared + (row * kPitch + column) * sizeof(float); }

  // `point(line, i)` gives a row and a column, which may lie beside the tile.
  template <int kLines, int kLength, class Gradient, class Term, class Point>
  DEVICE void add_lines(const Gradient& gradient, int first_entry, Term term, Point point) {
    const unsigned own = address(place.query_origin() - first_query, place.key_origin() - first_key) - shared;
    P::for_each([&](int q, int k) {
      store_shared(own + address(place.query_step(q), P::key_step(k)), __float_as_uint(of(term, q, k)));
    });
    __syncthreads();
    for (int line = threadIdx.x; line < kLines; line += Tiles::kThreads) {
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < kLength; ++i) {
        const int2 at = point(line, i);
        if (unsigned(at.y) < Tiles::kKeys) sum += __uint_as_float(load_shared(address(at.x, at.y)));
      }
      add_to_entry(gradient, example, head, first_entry + line, sum);
    }
    __syncthreads();
  }
};
