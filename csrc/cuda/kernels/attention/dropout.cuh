// The dropout pattern, as jax_attn/_problem/dropout.py defines it.
#pragma once

#include "attention/thread_coords.cuh"

// Decides which of a thread's weights dropout keeps, by hashing one random word for the query with one for the key.
// Each head has its own words.
template <class Coords>
class DropoutMask {
  // A thread's rows are 8 apart, so they belong to one head if the number of packed heads divides 8.
  static constexpr int kHeads = 8 % Tiles::kPackedHeads == 0 ? 1 : Coords::kQueries;

 public:
  DEVICE DropoutMask(const Parameters& p, int example, const Coords& coords) : drop_below_(p.drop_below) {
    if constexpr (!Options::kDropout) return;
    UNROLLED_FOR (int q = 0; q < Coords::kQueries; ++q) {
      query_words_[q] =
          coords.load_query_word(p.query_noise + head_offset(p, example, coords.head(q), p.queries), q, p.queries);
    }
    UNROLLED_FOR (int q = 0; q < kHeads; ++q) {
      const unsigned* words = p.key_noise + head_offset(p, example, coords.head(q), p.keys);
      UNROLLED_FOR (int k = 0; k < Coords::kKeys; ++k) key_words_[q][k] = coords.load_key_word(words, k, p.keys);
    }
  }

  DEVICE bool keeps(int q, int k) const {
    if constexpr (!Options::kDropout) return true;
    const unsigned bits = (query_words_[q] ^ key_words_[q % kHeads][k]) * 0x9E3779B1u;
    return (bits ^ bits >> 15) * 0x85EBCA77u >= drop_below_;
  }

 private:
  unsigned query_words_[Coords::kQueries], key_words_[kHeads][Coords::kKeys];
  const unsigned drop_below_;
};

// Zeroes the dropped weights. The factor 1 / (1 - rate), `dropout_scale`, is applied once, in the epilogue.
template <class Coords>
DEVICE void apply_dropout(const Parameters& p, int example, typename Coords::Scores& weights, const Coords& coords) {
  const DropoutMask<Coords> dropout(p, example, coords);
  Coords::for_each([&](int q, int k) {
    if (!dropout.keeps(q, k)) Coords::at(weights, q, k) = 0;
  });
}

DEVICE float dropout_scale(const Parameters& p) { return Options::kDropout ? p.survivor_scale : 1; }
