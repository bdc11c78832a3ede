// Elementary functions of vectors. The polynomials are minimax fits for relative error.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

// c0 + c1 x + c2 x^2 + ...
template <typename... Rest>
ALWAYS_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

// 2^f for f from 0 to 1. The fit is within 2e-9.
ALWAYS_INLINE Vec exp2_of_fraction(Vec f) {
  return polynomial(f, 1.0f, 0.693147063f, 0.240229309f, 0.0554852784f, 0.00967545435f, 0.00124678202f,
                    0.000216130153f);
}

// For x up to 88. It is exactly 1 at 0 and exactly 0 at -inf, and keeps NaN.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec power = x * 1.44269504f;
#ifdef JAX_ATTN_AVX512
  // `reduce` gives power - floor(power), or 0 for an infinity; `scalef` multiplies by 2^floor(power).
  const Vec fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, exp2_of_fraction(fraction), power);
#else
  // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits. -127 makes the field 0.
  constexpr float kRound = 0x1.8p23f + 127;
  const Vec clamped = max(splat(-126.75f), power);
  const Vec rounded = (clamped - 0.49999997f) + kRound;
  return exp2_of_fraction(clamped - (rounded - kRound)) * Vec(Words(rounded) << 23);
#endif
}

// Accurate relative to its result, since a soft cap multiplies that by a large number.
ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec near_zero =
      x + x * square * polynomial(square, -0.333332807f, 0.133314416f, -0.0537397042f, 0.0206390526f, -0.00570494635f);
  const Vec decay = exp(-2.0f * abs(x));
  const Vec elsewhere = Vec(Words((1.0f - decay) / (1.0f + decay)) | (Words(x) & 0x80000000));
  return abs(x) < 0.625f ? near_zero : elsewhere;
}

}  // namespace
}  // namespace jax_attn::cpu
