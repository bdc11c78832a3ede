// A thread's part of the operands that have an entry for each score: the bias and the dense mask.
//
// They come from far away. So a kernel starts their loads before it waits for the scores, and `landed` is the first
// thing to touch them.
#pragma once

#include "attention/place.cuh"

// Whatever the query's type is.
using BiasElement = decltype(element_of(Parameters{}.bias.data));

template <class P>
class BiasEntries {
  using Shape = Options::Bias;
  static constexpr int kBits = 8 * sizeof(BiasElement);

  // A load brings two keys' entries, if rows are aligned for that. Transposed scores pair queries instead, so there
  // the lanes that hold two neighbouring keys each load one query's pair, and then trade halves.
  static constexpr bool kTrades = Shape::kPaired && P::kTransposed && Shape::kPerQuery && kBits == 16;
  static constexpr int kQueryStep = kTrades ? 2 : 1, kKeyStep = Shape::kPaired && !P::kTransposed ? 2 : 1;
  static constexpr int kLoadBytes = kQueryStep * kKeyStep * sizeof(BiasElement);

  // Along an axis that shares its entries, a thread has only one.
  static constexpr int kQueries = Shape::kPerQuery || Tiles::kPackedHeads > 1 ? P::kQueries : 1;
  static constexpr int kKeys = Shape::kPerKey ? P::kKeys : 1;

 public:
  // `first` is the example's. An edge tile may reach beyond the array, so there the lengths bound what is read.
  template <bool kEdge>
  DEVICE void start(const Parameters& p, const BiasElement* first, const P& own, int query_length, int key_length) {
    const int odd = kTrades ? lane_row() % 2 : 0;
    const P place = own.moved(odd, -odd);
    if constexpr (Shape::kPerKey) first += place.key_origin();

    UNROLLED_FOR (int q = 0; q < kQueries; q += kQueryStep) {
      const BiasElement* row =
          first + place.head(q) * p.bias.head + (Shape::kPerQuery ? place.query(q) * p.bias.row : 0);
      UNROLLED_FOR (int k = 0; k < kKeys; k += kKeyStep) {
        const bool within = (!Shape::kPerQuery || place.query_below(q, query_length)) &&
                            (!Shape::kPerKey || place.key_below(k, key_length));
        words_[q / kQueryStep][k / kKeyStep] = load_if<kLoadBytes>(!kEdge || within, row + P::key_step(k));
      }
    }
  }

  DEVICE BiasEntries landed() const {
    BiasEntries entries = *this;
    if constexpr (kTrades) {
      const unsigned own_halves = lane_row() % 2 ? 0x3276 : 0x5410;
      UNROLLED_FOR (auto& row : entries.words_) {
        UNROLLED_FOR (auto& word : row) word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 4), own_halves);
      }
    }
    return entries;
  }

  DEVICE float at(int q, int k) const {
    const int half = q % kQueryStep + k % kKeyStep;
    return to_float<BiasElement>(words_[q % kQueries / kQueryStep][k % kKeys / kKeyStep] >> half * kBits);
  }

 private:
  decltype(load_if<kLoadBytes>(true, nullptr)) words_[kQueries / kQueryStep][kKeys / kKeyStep];
};

// XLA has packed the mask into bits, for the way in which this kernel holds the scores. For every 128 columns a row has
// four words, one for each lane of a quad, with that lane's columns in order.
template <class P>
class MaskBits {
  using F = typename P::Scores;
  static DEVICE constexpr int bit_of(int c) { return F::column_step(c) / 4 + c % 2; }
  static constexpr int kWords = bit_of(F::kThreadColumns - 1) / 32 + 1;

 public:
  // `first` is the example's.
  DEVICE void start(const Parameters& p, const unsigned* first, const P& place) {
    const unsigned column = P::kTransposed ? place.query_origin() : place.key_origin();
    first += column / 128 * p.mask.column + lane_index() % 4;
    shift_ = column % 128 / 8 * 2;

    UNROLLED_FOR (int r = 0; r < F::kThreadRows; ++r) {
      const int row = P::kTransposed ? place.key_origin() + P::key_step(r) : place.query(r);
      const unsigned* words = first + place.head(r) * p.mask.head + row * p.mask.row;
      const bool within = row < (P::kTransposed ? p.keys : p.queries);
      UNROLLED_FOR (int w = 0; w <= kWords; ++w) words_[r][w] = load_if<4>(within, words + w * p.mask.column);
    }
  }

  DEVICE MaskBits landed() const {
    MaskBits bits;
    UNROLLED_FOR (int r = 0; r < F::kThreadRows; ++r) {
      UNROLLED_FOR (int w = 0; w < kWords; ++w)
        bits.words_[r][w] = __funnelshift_r(words_[r][w], words_[r][w + 1], shift_);
    }
    return bits;
  }

  DEVICE bool at(int q, int k) const {
    const int r = P::kTransposed ? k : q, bit = bit_of(P::kTransposed ? q : k);
    return words_[r][bit / 32] & 1u << bit % 32;
  }

 private:
  unsigned words_[F::kThreadRows][kWords + 1];  // One more, since the thread's first bit lies anywhere in a word.
  unsigned shift_;
};
