// Sparse attention's accumulators of dK and dV: zeroed arrays in the keys' layout, to which any block may add.
//
// They are float32, or with `reproducible` 64-bit integers, whose sums do not depend on the order of addition. The
// kernel then runs twice, and computes the same terms both times. The first run finds each row's largest term. The
// second adds the terms in units of 2^-p.fraction_bits of that, which leaves room for as many terms as a row can get.
// jax_attn/_backends/cuda/sm80_sparse.py converts the integers back.
#pragma once

#include "attention/chosen_keys.cuh"

// Adds warps' fragments to the accumulator of one key head. `Sums` has rows of kWidth elements. With `reproducible`,
// `Largest` has the bits of each row's largest magnitude.
template <int kWidth, class Sums, class Largest>
class KeyGradientSums {
 public:
  DEVICE KeyGradientSums(const Parameters& p, const Sums& sums, const Largest& largest, int example, int key_head)
      : p_(p), sums_(sums), largest_(largest), example_(example), key_head_(key_head) {}

  // Row i of `terms` belongs to the key in place `first_place` + i. Empty places and hidden keys get nothing.
  template <class Frag>
  DEVICE void add(const Frag& terms, GatheredKeys keys, int first_place, int first_column) const {
    UNROLLED_FOR (int r = 0; r < Frag::kThreadRows; ++r) {
      const int place = first_place + lane_row() + Frag::row_offset(r);
      if (Options::kReproducible && p_.finds_largest_terms) {
        record_largest(terms, r, keys.at(place));
      } else if constexpr (Options::kHasVectorAtomics && !Options::kReproducible) {
        add_vectors(terms, r, keys.at(place), first_column);
      } else {
        add_scalars(terms, r, {keys.at(place & ~1), keys.at(place | 1)}, first_column);
      }
    }
  }

 private:
  template <class Tensor>
  DEVICE auto* row_of(const Tensor& tensor, TileKey key) const {
    return row_pointer(tensor, example_, key_head_, key.index);
  }

  // Magnitudes are ordered as their bits are, with NaN above infinity.
  template <class Frag>
  DEVICE void record_largest(const Frag& terms, int r, TileKey key) const {
    unsigned bits = 0;
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; ++c) bits = max(bits, __float_as_uint(terms.at(r, c)) << 1);
    UNROLLED_FOR (int lane = 1; lane < 4; lane *= 2) bits = max(bits, __shfl_xor_sync(kFullWarpMask, bits, lane));
    if (key.is_valid && lane_column() == 0) atomicMax(row_of(largest_, key), bits >> 1);
  }

  template <class Frag>
  DEVICE void add_vectors(const Frag& terms, int r, TileKey key, int first_column) const {
    const bool odd = lane_index() % 2;  // Neighbouring lanes swap a pair, to get four consecutive columns each.
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; c += 4) {
      float vector[4];
      UNROLLED_FOR (int i = 0; i < 2; ++i) {
        const float left = terms.at(r, c + i), right = terms.at(r, c + 2 + i);
        const float received = __shfl_xor_sync(kFullWarpMask, odd ? left : right, 1);
        vector[i] = odd ? received : left, vector[2 + i] = odd ? right : received;
      }
      const int column = first_column + lane_column() + (odd ? 6 : 0) + Frag::column_offset(c);
      if (key.is_valid && column < kWidth) atomic_add_v4(row_of(sums_, key) + column, vector);
    }
  }

  // Lanes with neighbouring rows, those of `keys`, swap half their values, so that each addition fills whole sectors.
  template <class Frag>
  DEVICE void add_scalars(const Frag& terms, int r, const TileKey (&keys)[2], int first_column) const {
    const bool odd = lane_row() % 2;
    const float per_unit[2] = {inverse_unit(keys[0]), inverse_unit(keys[1])};
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; c += 2) {
      const float received = __shfl_xor_sync(kFullWarpMask, odd ? terms.at(r, c) : terms.at(r, c + 1), 4);
      const float values[2] = {odd ? received : terms.at(r, c), odd ? terms.at(r, c + 1) : received};
      const int column = first_column + lane_column() + odd + Frag::column_offset(c);
      UNROLLED_FOR (int i = 0; i < 2; ++i) {
        if (!keys[i].is_valid || column >= kWidth) continue;
        if constexpr (Options::kReproducible) {
          atomic_add(reinterpret_cast<int64*>(row_of(sums_, keys[i])) + column, __float2ll_rn(values[i] * per_unit[i]));
        } else {
          atomic_add(row_of(sums_, keys[i]) + column, values[i]);
        }
      }
    }
  }

  // The unit is a power of two, and no less than float32's smallest normal number.
  DEVICE float inverse_unit(TileKey key) const {
    if constexpr (!Options::kReproducible) return 1;
    const int exponent = predicated_load<4>(key.is_valid, row_of(largest_, key)) >> 23;
    return __uint_as_float((254 - max(exponent - p_.fraction_bits, 1)) << 23);
  }

  const Parameters& p_;
  const Sums& sums_;
  const Largest& largest_;
  const int example_, key_head_;
};

template <int kWidth, class Sums, class Largest>
DEVICE auto key_gradient_sums(const Parameters& p, const Sums& sums, const Largest& largest, int example,
                              int key_head) {
  return KeyGradientSums<kWidth, Sums, Largest>(p, sums, largest, example, key_head);
}
