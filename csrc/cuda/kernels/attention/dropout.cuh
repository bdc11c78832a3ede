// The dropout pattern, as jax_attn/_problem/dropout.py defines it.
#pragma once

#include "attention/place.cuh"

// The words of a thread's queries and keys. Each head has its own.
template <class P>
class Noise {
  static constexpr int kHeads = 8 % Tiles::kPackedHeads == 0 ? 1 : P::kQueries;  // A thread's rows are 8 apart.

 public:
  DEVICE Noise(const Parameters& p, int example, const P& place) : drop_below_(p.drop_below) {
    if constexpr (!Options::kDropout) return;
    UNROLLED_FOR (int q = 0; q < P::kQueries; ++q) {
      of_query_[q] = place.query_word(p.query_noise + head_start(p, example, place.head(q), p.queries), q, p.queries);
    }
    UNROLLED_FOR (int q = 0; q < kHeads; ++q) {
      const unsigned* words = p.key_noise + head_start(p, example, place.head(q), p.keys);
      UNROLLED_FOR (int k = 0; k < P::kKeys; ++k) of_key_[q][k] = place.key_word(words, k, p.keys);
    }
  }

  DEVICE bool survives(int q, int k) const {
    if constexpr (!Options::kDropout) return true;
    const unsigned bits = (of_query_[q] ^ of_key_[q % kHeads][k]) * 0x9E3779B1u;
    return (bits ^ bits >> 15) * 0x85EBCA77u >= drop_below_;
  }

 private:
  unsigned of_query_[P::kQueries], of_key_[kHeads][P::kKeys];
  const unsigned drop_below_;
};

// Zeroes the dropped weights. The survivors are scaled up later, all at once, by `survivor_scale`.
template <class P>
DEVICE void drop(const Parameters& p, int example, typename P::Scores& weights, const P& place) {
  const Noise<P> noise(p, example, place);
  P::for_each([&](int q, int k) {
    if (!noise.survives(q, k)) P::at(weights, q, k) = 0;
  });
}

DEVICE float survivor_scale(const Parameters& p) { return Options::kDropout ? p.survivor_scale : 1; }
