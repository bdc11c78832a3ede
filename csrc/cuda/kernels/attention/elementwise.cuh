// The elementwise operations of a score_mod or mask_mod, with XLA's semantics.
//
// Floating-point operations are never fused into FMAs, since the forward and backward kernels must compute identical
// scores.
#pragma once

#include "ptx/math.cuh"

namespace op {

// Integers wrap around on overflow, which C++ defines only for unsigned types.
template <class T>
DEVICE T add(T a, T b) {
  return unsigned(a) + unsigned(b);
}
template <class T>
DEVICE T sub(T a, T b) {
  return unsigned(a) - unsigned(b);
}
template <class T>
DEVICE T mul(T a, T b) {
  return unsigned(a) * unsigned(b);
}
template <class T>
DEVICE T neg(T x) {
  return -unsigned(x);
}
template <class T>
DEVICE T abs(T x) {
  return x < T{} ? neg(x) : x;
}
template <class T>
DEVICE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE T max(T a, T b) {
  return a > b ? a : b;
}

// Integer division rounds towards zero, and x / 0 has all bits set.
DEVICE unsigned div(unsigned a, unsigned b) { return b == 0 ? ~0u : a / b; }
DEVICE int div(int a, int b) { return b == 0 ? -1 : b == -1 ? neg(a) : a / b; }
template <class T>
DEVICE T rem(T a, T b) {
  return sub(a, mul(div(a, b), b));
}

DEVICE unsigned shift_left(unsigned x, unsigned shift) { return shift < 32 ? x << shift : 0; }
DEVICE unsigned shift_right_logical(unsigned x, unsigned shift) { return shift < 32 ? x >> shift : 0; }
DEVICE int shift_right_arithmetic(int x, unsigned shift) { return x >> min(shift, 31u); }

DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float sub(float a, float b) { return __fsub_rn(a, b); }
DEVICE float mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE float neg(float x) { return -x; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float min(float a, float b) { return min_propagate_nan(a, b); }
DEVICE float max(float a, float b) { return max_propagate_nan(a, b); }
DEVICE float rem(float a, float b) { return fmodf(a, b); }

// IEEE division and square root call a subroutine, which would serialise wgmma. The approximate instructions plus one
// Newton step are still exact whenever the true result is representable, as in 49 / 7.
DEVICE float newton_step(float estimate, float error, float derivative) {
  const float refined = fmaf(error, fast_divide(1, derivative), estimate);
  return fabsf(refined) < kInfinity ? refined : estimate;
}
DEVICE float div(float a, float b) {
  const float estimate = fast_divide(a, b);
  return newton_step(estimate, fmaf(-b, estimate, a), b);
}
DEVICE float sqrt(float x) {
  const float estimate = fast_sqrt(x);
  return newton_step(estimate, fmaf(-estimate, estimate, x), 2 * estimate);
}

DEVICE float floor(float x) { return floorf(x); }
DEVICE float round(float x) { return rintf(x); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float tanh(float x) { return tanhf(x); }

// Reduces x to [-pi, pi], with 2 pi split into two floats. That is accurate up to about |x| = 2^22.
DEVICE float reduce_angle(float x) {
  const float turns = rintf(mul(x, 0.159154937f));
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}
// The hardware's sine has an absolute error, which would swamp a small result, as in sin(x) / x. So small angles use
// the Taylor series. That error is several float32 roundings, so split TF32 takes the library's functions.
DEVICE float sin(float x) {
  if constexpr (Options::kSplitTf32) return sinf(x);
  const float angle = reduce_angle(x), square = mul(angle, angle);
  const float series = fmaf(fmaf(fmaf(-1.f / 5040, square, 1.f / 120), square, -1.f / 6), square, 1);
  return fabsf(angle) < 0.5f ? mul(angle, series) : __sinf(angle);
}
DEVICE float cos(float x) { return Options::kSplitTf32 ? cosf(x) : __cosf(reduce_angle(x)); }

// Conversions to integers. Floats saturate, and NaN gives 0.
template <class T>
DEVICE int to_int(T x) {
  return x;
}
template <class T>
DEVICE unsigned to_uint(T x) {
  return x;
}
DEVICE int to_int(float x) { return __float2int_rz(x); }
DEVICE unsigned to_uint(float x) { return __float2uint_rz(x); }
DEVICE float to_bfloat16(float x) { return to_float<BFloat16>(pack_pair<BFloat16>(x, 0)); }
DEVICE float to_float16(float x) { return to_float<Float16>(pack_pair<Float16>(x, 0)); }

}  // namespace op
