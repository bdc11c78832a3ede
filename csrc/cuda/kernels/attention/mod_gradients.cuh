// Accumulates the gradients of the arrays that a `score_mod` reads. Any block may add to any entry, with atomics.
//
// A small array's gradient has several copies, so that threads do not contend for one address. XLA sums the copies.
//
// With `reproducible`, each entry of a copy is kBins 64-bit integers, whose sums do not depend on the order of
// addition. Bin i sums, exactly, the mantissas of the floats with exponents 8i to 8i + 7, and has room for 2^32 of
// them. The last bin counts infinities and NaN.
#pragma once

#include "attention/mod_interface.cuh"

constexpr int kBins = Options::kReproducible ? 33 : 1;

// Atomically adds `amount` to one entry of `gradient`, whose layout is [batch][head][entry][bin][copy].
template <class Gradient>
DEVICE void add_to_entry(const Gradient& gradient, int example, int head, unsigned entry, float amount) {
  if (amount == 0) return;
  const unsigned copies = gradient.copies, copy = (blockIdx.x * Tiles::kThreads + threadIdx.x) & (copies - 1);
  auto index_of = [&](int bin) {
    return example * gradient.batch + head * gradient.head + (int64(entry) * kBins + bin) * copies + copy;
  };
  if constexpr (Options::kReproducible) {
    const unsigned bits = __float_as_uint(amount), exponent = bits >> 23 & 255;
    const int64 magnitude = exponent == 0 ? 0 : int64(bits & 0x7FFFFF | 0x800000) << exponent % 8;
    int64* sums = reinterpret_cast<int64*>(gradient.data);
    if (exponent == 255) return atomic_add(sums + index_of(kBins - 1), 1);
    atomic_add(sums + index_of(exponent / 8), amount < 0 ? -magnitude : magnitude);
  } else {
    atomic_add(reinterpret_cast<float*>(gradient.data) + index_of(0), amount);
  }
}

// One score's contribution to the gradient of a table that is indexed by a computed `entry`.
struct TableGradientTerm {
  float amount;
  int entry;
};

// Reduces one tile's contributions into the operands' gradients. Each `add_*` method evaluates `term(context, score,
// cotangent)` at every score, and sums over the scores that read the same entry. All threads of the block must call it.
//
// Per-query, per-key and per-diagonal terms go through shared memory, where one thread sums each row, column or
// diagonal.
template <class Coords>
class ModGradientReducer {
  using Scores = typename Coords::Scores;
  static constexpr int kPitch = Tiles::kKeys + 1;  // Odd, so that neither rows nor columns have bank conflicts.

 public:
  static constexpr int kSharedBytes = Tiles::kQueries * kPitch * sizeof(float);

  const unsigned shared;
  const int example, head, first_query, first_key;
  const Coords coords;
  Scores scores, cotangents;

  template <class Gradient, class Term>
  DEVICE void add_per_head(const Gradient& gradient, Term term) {
    float sum = 0;
    Coords::for_each([&](int q, int k) { sum += evaluate(term, q, k); });
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(kFullWarpMask, sum, distance);
    if (lane_index() == 0) add_to_entry(gradient, example, head, 0, sum);
  }

  template <class Gradient, class Term>
  DEVICE void add_per_query(const Gradient& gradient, Term term) {
    reduce_lines<Tiles::kQueries, Tiles::kKeys>(gradient, first_query, term,
                                                [](int line, int i) { return int2{line, i}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_per_key(const Gradient& gradient, Term term) {
    reduce_lines<Tiles::kKeys, Tiles::kQueries>(gradient, first_key, term,
                                                [](int line, int i) { return int2{i, line}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_per_diagonal(const Gradient& gradient, Term term) {
    constexpr int kLastRow = Tiles::kQueries - 1;
    const int first = gradient.main_diagonal + first_key - first_query - kLastRow;
    reduce_lines<kLastRow + Tiles::kKeys, Tiles::kQueries>(
        gradient, first, term, [](int line, int i) { return int2{i, line - kLastRow + i}; });
  }

  template <class Gradient, class Term>
  DEVICE void add_entry(const Gradient& gradient, Term term) {
    Coords::for_each([&](int q, int k) {
      const TableGradientTerm table_term = evaluate(term, q, k);
      add_to_entry(gradient, example, head, min(unsigned(table_term.entry), unsigned(gradient.last)),
                   table_term.amount);
    });
  }

 private:
  template <class Term>
  DEVICE auto evaluate(Term term, int q, int k) {
    return term(ModContext<Coords>{example, coords, q, k}, Coords::at(scores, q, k), Coords::at(cotangents, q, k));
  }

  DEVICE unsigned address(int row, int column) const { return shared + (row * kPitch + column) * sizeof(float); }

  // Sums the terms along each of kLines lines, and adds sum i to entry `first_entry` + i. `point(line, i)` returns the
  // row and column of a line's i-th element. Columns outside the tile are skipped.
  template <int kLines, int kLength, class Gradient, class Term, class Point>
  DEVICE void reduce_lines(const Gradient& gradient, int first_entry, Term term, Point point) {
    const unsigned thread_offset =
        address(coords.query_origin() - first_query, coords.key_origin() - first_key) - shared;
    Coords::for_each([&](int q, int k) {
      store_shared(thread_offset + address(coords.relative_query(q), Coords::relative_key(k)),
                   __float_as_uint(evaluate(term, q, k)));
    });
    __syncthreads();
    for (int line = threadIdx.x; line < kLines; line += Tiles::kThreads) {
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < kLength; ++i) {
        const int2 element = point(line, i);
        if (unsigned(element.y) < Tiles::kKeys) sum += __uint_as_float(load_shared(address(element.x, element.y)));
      }
      add_to_entry(gradient, example, head, first_entry + line, sum);
    }
    __syncthreads();
  }
};
