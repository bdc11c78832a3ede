// Loads a thread's part of the two operands that have an entry for each score: the bias and the dense mask.
//
// These loads usually miss the caches. So a kernel calls `start_load` before it waits for Q K^T, and the loaded
// registers are not touched until `finish_load`.
#pragma once

#include "attention/thread_coords.cuh"

// The bias has its own type, which may differ from Element.
using BiasElement = decltype(pointee_type(Parameters{}.bias.data));

template <class Coords>
class BiasFragment {
  using Shape = Options::Bias;
  static constexpr int kBits = 8 * sizeof(BiasElement);

  // One load fetches the entries of two neighbouring keys, if the rows are aligned for that. With transposed scores a
  // thread holds neighbouring queries instead. Two lanes with neighbouring keys then each load the pair of one query,
  // and swap halves.
  static constexpr bool kSwapsHalves = Shape::kPaired && Coords::kTransposed && Shape::kPerQuery && kBits == 16;
  static constexpr int kQueriesPerLoad = kSwapsHalves ? 2 : 1;
  static constexpr int kKeysPerLoad = Shape::kPaired && !Coords::kTransposed ? 2 : 1;
  static constexpr int kLoadBytes = kQueriesPerLoad * kKeysPerLoad * sizeof(BiasElement);

  // Along an axis over which the bias is broadcast, a thread holds only one entry.
  static constexpr int kQueries = Shape::kPerQuery || Tiles::kPackedHeads > 1 ? Coords::kQueries : 1;
  static constexpr int kKeys = Shape::kPerKey ? Coords::kKeys : 1;

 public:
  // `base` points to the example's bias. An edge tile may reach beyond the array, so its loads are bounded by the
  // lengths.
  template <bool kIsEdge>
  DEVICE void start_load(const Parameters& p, const BiasElement* base, const Coords& thread_coords, int query_length,
                         int key_length) {
    const int odd = kSwapsHalves ? lane_row() % 2 : 0;
    const Coords coords = thread_coords.offset_by(odd, -odd);
    if constexpr (Shape::kPerKey) base += coords.key_origin();

    UNROLLED_FOR (int q = 0; q < kQueries; q += kQueriesPerLoad) {
      const BiasElement* row =
          base + coords.head(q) * p.bias.head + (Shape::kPerQuery ? coords.query(q) * p.bias.row : 0);
      UNROLLED_FOR (int k = 0; k < kKeys; k += kKeysPerLoad) {
        const bool in_bounds = (!Shape::kPerQuery || coords.query_below(q, query_length)) &&
                               (!Shape::kPerKey || coords.key_below(k, key_length));
        words_[q / kQueriesPerLoad][k / kKeysPerLoad] =
            predicated_load<kLoadBytes>(!kIsEdge || in_bounds, row + Coords::relative_key(k));
      }
    }
  }

  DEVICE BiasFragment finish_load() const {
    BiasFragment fragment = *this;
    if constexpr (kSwapsHalves) {
      const unsigned selector = lane_row() % 2 ? 0x3276 : 0x5410;
      UNROLLED_FOR (auto& row : fragment.words_) {
        UNROLLED_FOR (auto& word : row) word = __byte_perm(word, __shfl_xor_sync(kFullWarpMask, word, 4), selector);
      }
    }
    return fragment;
  }

  DEVICE float at(int q, int k) const {
    const int half = q % kQueriesPerLoad + k % kKeysPerLoad;
    return to_float<BiasElement>(words_[q % kQueries / kQueriesPerLoad][k % kKeys / kKeysPerLoad] >> half * kBits);
  }

 private:
  decltype(predicated_load<kLoadBytes>(true, nullptr)) words_[kQueries / kQueriesPerLoad][kKeys / kKeysPerLoad];
};

// A thread's bits of the dense mask. XLA has packed them to match this kernel's fragment layout: for every 128 columns
// a row has four words, one for each lane of a quad, with that lane's columns in order.
template <class Coords>
class MaskBits {
  using Frag = typename Coords::Scores;
  static DEVICE constexpr int bit_of(int c) { return Frag::column_offset(c) / 4 + c % 2; }
  static constexpr int kWords = bit_of(Frag::kThreadColumns - 1) / 32 + 1;

 public:
  // `base` points to the example's packed mask.
  DEVICE void start_load(const Parameters& p, const unsigned* base, const Coords& coords) {
    const unsigned column = Coords::kTransposed ? coords.query_origin() : coords.key_origin();
    base += column / 128 * p.mask.column + lane_index() % 4;
    shift_ = column % 128 / 8 * 2;

    UNROLLED_FOR (int r = 0; r < Frag::kThreadRows; ++r) {
      const int row = Coords::kTransposed ? coords.key_origin() + Coords::relative_key(r) : coords.query(r);
      const unsigned* words = base + coords.head(r) * p.mask.head + row * p.mask.row;
      const bool in_bounds = row < (Coords::kTransposed ? p.keys : p.queries);
      UNROLLED_FOR (int w = 0; w <= kWords; ++w) {
        words_[r][w] = predicated_load<4>(in_bounds, words + w * p.mask.column);
      }
    }
  }

  DEVICE MaskBits finish_load() const {
    MaskBits bits;
    UNROLLED_FOR (int r = 0; r < Frag::kThreadRows; ++r) {
      UNROLLED_FOR (int w = 0; w < kWords; ++w) {
        bits.words_[r][w] = __funnelshift_r(words_[r][w], words_[r][w + 1], shift_);
      }
    }
    return bits;
  }

  DEVICE bool at(int q, int k) const {
    const int r = Coords::kTransposed ? k : q, bit = bit_of(Coords::kTransposed ? q : k);
    return words_[r][bit / 32] & 1u << bit % 32;
  }

 private:
  // One extra word, since the thread's first bit may lie anywhere in a word.
  unsigned words_[Frag::kThreadRows][kWords + 1];
  unsigned shift_;
};
