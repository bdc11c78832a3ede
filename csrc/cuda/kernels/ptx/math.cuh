// Approximate functions, and conversions between the element types.
#pragma once

#include "ptx/base.cuh"

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Both are within two roundings.
DEVICE float fast_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The instruction is good to 11 bits, which would show in any element finer than bfloat16.
DEVICE float fast_tanh(float x) {
  if constexpr (kSame<Element, BFloat16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    // Near 0 the exponential's form cancels, and the series takes over. Either is good to 17 bits.
    float inverse = fast_exp2(2 * kLog2E * x) + 1;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    return fabsf(x) < 0.0625f ? fmaf(x * x, x * (-1.0f / 3), x) : fmaf(inverse, -2, 1);
  }
}

// Two floats as two 16-bit numbers in one word.
template <class T>
DEVICE unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The T in the low bits of a word.
template <class T>
DEVICE float to_float(unsigned bits) {
  if constexpr (kSame<T, Float16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
  } else {
    return __uint_as_float(kSame<T, BFloat16> ? bits << 16 : bits);
  }
}

// What rounding to the 16-bit T takes from x.
template <class T>
DEVICE float rounding_loss(float x) {
  return __fadd_rn(x, -to_float<T>(pack<T>(x, 0)));
}

// The tensor cores would truncate. Before Hopper this takes three instructions.
DEVICE unsigned round_to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
