// The dropout pattern, as jax_attn/_problem/dropout.py defines it.
#pragma once

#include "attention/place.cuh"

// Whether the weight (q, k) survives.
template <class P>
DEVICE bool survives(const Parameters& p, int example, const P& place, int q, int k) {
  if constexpr (!Options::kDropout) return true;
  const unsigned* query_words = p.query_noise + head_start(p, example, place.head(q), p.queries);
  const unsigned* key_words = p.key_noise + head_start(p, example, place.head(q), p.keys);
  unsigned bits = (place.query_word(query_words, q, p.queries) ^ place.key_word(key_words, k, p.keys)) * 0x9E3779B1u;
  bits = (bits ^ bits >> 15) * 0x85EBCA77u;
  return bits >= p.drop_below;
}

// Zeroes the dropped weights. The survivors are scaled up later, all at once, by `survivor_scale`.
template <class P>
DEVICE void drop(const Parameters& p, int example, typename P::Scores& weights, const P& place) {
  P::for_each([&](int q, int k) {
    if (!survives(p, example, place, q, k)) P::at(weights, q, k) = 0;
  });
}

DEVICE float survivor_scale(const Parameters& p) { return Options::kDropout ? p.survivor_scale : 1; }
