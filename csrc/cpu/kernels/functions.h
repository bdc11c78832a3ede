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

// 2^f for f from 0 to 1, highest power first. Weights that are about to be rounded to bfloat16 can spare a term, but
// only one: their sum makes the float32 log-sum-exp.
#ifdef JAX_ATTN_AVX512_BF16
constexpr float kExp2[] = {0.00186713005f, 0.00901703071f, 0.0557999127f, 0.240164444f, 0.693151295f, 1};  // To 1e-7.
#else
constexpr float kExp2[] = {
    0.000216130153f, 0.00124678202f, 0.00967545435f, 0.0554852784f, 0.240229309f, 0.693147063f, 1};  // To 2e-9.
#endif

// One exponential is a long chain of dependent instructions. This many, step by step together, keep the processor busy.
constexpr int kChains = 4;

// In place, for x up to 88. It is exactly 1 at 0 and exactly 0 at -inf, and keeps NaN.
template <int kCount>
ALWAYS_INLINE void exp_each(Vec (&x)[kCount]) {
  Vec fraction[kCount], sum[kCount];
  UNROLLED for (int i = 0; i < kCount; ++i) {
    x[i] *= 1.44269504f;
#ifdef JAX_ATTN_AVX512
    fraction[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x), or 0 at -inf.
#else
    // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits. -127 makes it 0.
    constexpr float kRound = 0x1.8p23f + 127;
    const Vec clamped = max(splat(-126.75f), x[i]);
    x[i] = (clamped - 0.49999997f) + kRound;
    fraction[i] = clamped - (x[i] - kRound);
#endif
    sum[i] = splat(kExp2[0]);
  }
  constexpr int kTerms = std::size(kExp2);
  UNROLLED for (int term = 1; term < kTerms; ++term) {
    UNROLLED for (int i = 0; i < kCount; ++i) sum[i] = sum[i] * fraction[i] + kExp2[term];
  }
  UNROLLED for (int i = 0; i < kCount; ++i) {
#ifdef JAX_ATTN_AVX512
    x[i] = _mm512_maskz_scalef_ps(0xFFFF, sum[i], x[i]);  // Multiplies by 2^floor(x).
#else
    x[i] = sum[i] * Vec(Words(x[i]) << 23);
#endif
  }
}

ALWAYS_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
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
