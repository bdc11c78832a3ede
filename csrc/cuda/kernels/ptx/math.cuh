// Approximate functions, and conversions between the element types.
#pragma once

#include "ptx/base.cuh"

// Tensor cores multiply float32 in TF32, which has 11 significant bits. A kernel either rounds each operand to that, or
// with Options::kSplitTf32 splits it into two TF32 parts, whose products are as accurate as float32's.
constexpr bool kTf32 = kIsSame<Element, float>;
constexpr bool kRoundsToTf32 = kTf32 && !Options::kSplitTf32;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Approximate division and square root, each within 2 ulp.
DEVICE float fast_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float min_propagate_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float max_propagate_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// tanh.approx is accurate to 11 bits, which is enough only for bfloat16 inputs. float16 and TF32 go through exp2.
DEVICE float fast_tanh(float x) {
  if constexpr (Options::kSplitTf32) {
    return tanhf(x);
  } else if constexpr (kIsSame<Element, BFloat16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    // 1 - 2 / (exp(2x) + 1) cancels near 0, so the Taylor series is used there. Both are accurate to 17 bits.
    float inverse = fast_exp2(2 * kLog2E * x) + 1;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    return fabsf(x) < 0.0625f ? fmaf(x * x, x * (-1.0f / 3), x) : fmaf(inverse, -2, 1);
  }
}

// Rounds two floats to the 16-bit type T, and packs them into one 32-bit word.
template <class T>
DEVICE unsigned pack_pair(float low, float high) {
  unsigned word;
  if constexpr (kIsSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Converts the T in the low bits of a word to float.
template <class T>
DEVICE float to_float(unsigned bits) {
  if constexpr (kIsSame<T, Float16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
  } else {
    return __uint_as_float(kIsSame<T, BFloat16> ? bits << 16 : bits);
  }
}

// Returns x - round(x), where round converts to the 16-bit type T.
template <class T>
DEVICE float rounding_remainder(float x) {
  return __fadd_rn(x, -to_float<T>(pack_pair<T>(x, 0)));
}

// Rounds an operand to the nearest TF32, since the tensor cores would otherwise truncate. Before Hopper this takes
// three instructions. A kernel that splits its operands needs all their bits, and there this does nothing.
DEVICE unsigned round_to_tf32(unsigned bits) {
  if constexpr (kRoundsToTf32) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Splits a float32 into the nearest TF32 and the rest. The tensor cores ignore at most the last bit of that rest.
//
// The high part is always finite, or its product with the other operand's low part, which may have either sign or be 0,
// would turn an infinite product into NaN. So whatever would round to infinity goes into the low part, as does NaN.
DEVICE void split_tf32(unsigned bits, unsigned& high, unsigned& low) {
  constexpr unsigned kHalfUlp = 0x1000, kTf32Bits = 0xFFFFE000, kTopExponentBit = 0x40000000;
  const float x = __uint_as_float(bits);
  high = (bits + kHalfUlp) & kTf32Bits;
  if (!(fabsf(x) < 0x1.FFEp127f)) high &= ~kTopExponentBit;  // Turns infinity into 1, with the same sign.
  low = __float_as_uint(__fsub_rn(x, __uint_as_float(high)));
}
