// Vectorised elementary functions. The polynomials are fitted to minimise the relative error.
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

// The coefficients of 2^f, highest power first. Weights that will be rounded to bfloat16 can do with one term fewer,
// but no more than that, because their sum gives the float32 log-sum-exp.
#if defined(JAX_ATTN_AVX512_BF16)  // For f in [0, 1], within 1e-7.
constexpr float kExp2[] = {0.00186713005f, 0.00901703071f, 0.0557999127f, 0.240164444f, 0.693151295f, 1};
#elif defined(JAX_ATTN_AVX512)  // For f in [0, 1], within 2e-9.
constexpr float kExp2[] = {
    0.000216130153f, 0.00124678202f, 0.00967545435f, 0.0554852784f, 0.240229309f, 0.693147063f, 1};
#else                           // For f in [-1/2, 1/2], within 3e-9.
constexpr float kExp2[] = {
    0.000153264977f, 0.00133908121f, 0.00961850584f, 0.0555035993f, 0.240226477f, 0.693147182f, 1};
#endif

// An exponential is a long chain of dependent instructions. Interleaving this many hides their latency.
constexpr int kExpInterleave = 4;

// Replaces each x by exp(x), for x up to 88. The result is exactly 1 at 0 and exactly 0 at -inf, and NaN stays NaN.
template <int kCount>
ALWAYS_INLINE void exp_interleaved(Vec (&x)[kCount]) {
  constexpr float kLog2e = 1.44269504f;
  Vec fraction[kCount], sum[kCount];
  UNROLLED for (int i = 0; i < kCount; ++i) {
#ifdef JAX_ATTN_AVX512
    x[i] *= kLog2e;
    fraction[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x), or 0 at -inf.
#else
    // Adding kRound rounds to an integer n, and leaves the exponent field of 2^n in the low bits. n = -127 gives 0.
    constexpr float kRound = 0x1.8p23f + 127;
    const Vec clamped = max(splat(-88), x[i]);
    x[i] = clamped * kLog2e + kRound;
    fraction[i] = clamped * kLog2e - (x[i] - kRound);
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
  exp_interleaved(one);
  return one[0];
}

// The relative error is small even near 0, which matters because a soft cap multiplies the result by a large number.
ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec near_zero =
      x + x * square * polynomial(square, -0.333332807f, 0.133314416f, -0.0537397042f, 0.0206390526f, -0.00570494635f);
  const Vec decay = exp(-2.0f * abs(x));
  const Vec elsewhere = Vec(Words((1.0f - decay) / (1.0f + decay)) | (Words(x) & 0x80000000));
  return abs(x) < 0.625f ? near_zero : elsewhere;
}

// The functions below serve users' `score_mod` and `mask_mod`, so they accept any float.

ALWAYS_INLINE Vec exp_full_range(Vec x) {
  return x < 88.0f ? exp(x) : exp(x > 89.0f ? splat(88) : x - 1.0f) * 2.71828183f;
}

// Returns the non-negative `magnitude` with the sign bit of `sign`.
ALWAYS_INLINE Vec with_sign_of(Vec sign, Vec magnitude) { return Vec(Words(magnitude) | (Words(sign) & 0x80000000)); }

// Rounds to the nearest integer, with ties to even. From 2^23 on, every float is an integer already.
ALWAYS_INLINE Vec round(Vec x) { return abs(x) < 0x1p23f ? with_sign_of(x, (abs(x) + 0x1p23f) - 0x1p23f) : x; }
ALWAYS_INLINE Vec floor(Vec x) { return round(x) > x ? round(x) - 1.0f : round(x); }

// x = 2^n m, with m within a factor sqrt(2) of 1. Then log(m) = 2 atanh((m - 1) / (m + 1)).
ALWAYS_INLINE Vec log(Vec x) {
  const Ints n = Ints(Words(x) - 0x3F3504F3) >> 23;
  const Vec m = Vec(Words(x) - (Words(n) << 23)), ratio = (m - 1.0f) / (m + 1.0f);
  const Vec log_m = ratio * polynomial(ratio * ratio, 2, 0.666668168f, 0.399746936f, 0.299284394f);
  const Vec elsewhere = x == 0.0f ? splat(-kInfinity) : x > 0.0f ? x : splat(std::numeric_limits<float>::quiet_NaN());
  return ((x > 0.0f) & (x < kInfinity)) ? __builtin_convertvector(n, Vec) * 0.693147181f + log_m : elsewhere;
}

// sin(x + quarter_turns * pi / 2). The argument is reduced in double precision.
ALWAYS_INLINE Vec sine(Vec x, int quarter_turns) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Doubles half_turns = __builtin_convertvector(x, Doubles) * 0.31830988618379067 + 0.5 * quarter_turns;
  const Doubles whole_turns = (half_turns * 0.5 + 0x1.8p52) - 0x1.8p52, within = half_turns - 2 * whole_turns;
  const Doubles nearest = (within + 0x1.8p52) - 0x1.8p52;  // -1, 0 or 1.
  const Vec angle = __builtin_convertvector((within - nearest) * (1 - 2 * nearest * nearest) * 3.141592653589793, Vec);
  return angle *
         polynomial(angle * angle, 1, -0.166666666f, 0.00833333086f, -0.000198408459f, 2.75244761e-6f, -2.38749825e-8f);
}

}  // namespace
}  // namespace jax_attn::cpu
