// What users' functions are written against. jax_attn/_backends/cuda/programs.py writes each as
//
//   bool mask_mod(const Parameters& p, At at)
//   Changed score_mod(const Parameters& p, At at, float score)
#pragma once

#include "attention/operations.cuh"
#include "attention/place.cuh"

struct Changed {
  float score, slope;  // The derivative by the old score. At a hidden one, it may be anything.
};

// One of a thread's scores, and how to read a function's operands there. XLA has padded them to whole tiles.
//
// The compiler merges loads from one address, so a thread loads once for each query, key or diagonal that it holds.
template <class P>
struct At {
  const int example;
  const P& place;
  const int q, k;

  // A ragged batch's examples share one row of an operand, each from its own first entry.
  template <class Operand>
  DEVICE Operand own_part(Operand operand, const int* firsts) const {
    operand.data += __ldg(firsts + example);
    return operand;
  }

  // Where heads are packed, a thread's rows share an operand only if it is the same for all heads.
  template <bool kPerHead, class Operand>
  DEVICE auto* row(const Operand& operand) const {
    return operand.data + example * operand.batch + (kPerHead ? place.head(q) * operand.head : 0);
  }

  template <bool kPerHead, class Operand>
  DEVICE auto per_head(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_query(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand) + place.query_origin() + place.query_step(q));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_key(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand) + place.key_origin() + P::key_step(k));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_diagonal(const Operand& operand) const {
    const auto* origin =
        row<kPerHead>(operand) + (int(operand.main_diagonal) + place.key_origin() - place.query_origin());
    return __ldg(origin + (P::key_step(k) - place.query_step(q)));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto entry(const Operand& operand, unsigned index) const {
    return __ldg(row<kPerHead>(operand) + min(index, unsigned(operand.last)));
  }
};
