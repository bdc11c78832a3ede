// The interface for the C++ that jax_attn/_backends/cuda/mods.py generates from a user's mask_mod and score_mod:
//
//   bool mask_mod(const Parameters& p, ModContext context)
//   ScoreWithDerivative score_mod(const Parameters& p, ModContext context, float score)
#pragma once

#include "attention/elementwise.cuh"
#include "attention/thread_coords.cuh"

struct ScoreWithDerivative {
  // The new score, and its derivative by the old one. At a masked score, the derivative may be anything.
  float score, derivative;
};

// The position of one of a thread's scores, with methods that load a function's operands at that position. XLA has
// padded the operands to whole tiles, so no load needs a bounds check.
//
// The compiler merges loads from one address, so a thread loads once for each query, key or diagonal that it holds.
template <class Coords>
struct ModContext {
  const int example;
  const Coords& coords;
  const int q, k;

  // In a ragged batch, all examples share one row of an operand. This advances it to this example's first entry.
  template <class Operand>
  DEVICE Operand ragged_slice(Operand operand, const int* starts) const {
    operand.data += __ldg(starts + example);
    return operand;
  }

  // The operand's row for this example and head. With pack-GQA a thread's rows belong to several heads, so kPerHead =
  // false lets the compiler merge their loads.
  template <bool kPerHead, class Operand>
  DEVICE auto* row(const Operand& operand) const {
    return operand.data + example * operand.batch + (kPerHead ? coords.head(q) * operand.head : 0);
  }

  template <bool kPerHead, class Operand>
  DEVICE auto per_head(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_query(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand) + coords.query_origin() + coords.relative_query(q));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_key(const Operand& operand) const {
    return __ldg(row<kPerHead>(operand) + coords.key_origin() + Coords::relative_key(k));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto per_diagonal(const Operand& operand) const {
    const auto* origin =
        row<kPerHead>(operand) + (int(operand.main_diagonal) + coords.key_origin() - coords.query_origin());
    return __ldg(origin + (Coords::relative_key(k) - coords.relative_query(q)));
  }
  template <bool kPerHead, class Operand>
  DEVICE auto entry(const Operand& operand, unsigned index) const {
    return __ldg(row<kPerHead>(operand) + min(index, unsigned(operand.last)));
  }
};
