// Conversion from float8_e4m3fn, the one 8-bit float that a KV cache may hold.
#pragma once

#include "ptx/math.cuh"

// Converts byte i of a word to float.
DEVICE float float8_to_float(unsigned word, int i) {
#if __CUDA_ARCH__ >= 890
  unsigned pair;  // The compiler merges this with the conversion of the neighbouring byte.
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(word >> i / 2 * 16)));
  return to_float<Float16>(pair >> i % 2 * 16);
#else
  // Shifted into a float16, an e4m3 number has 1/256 of its value. For NaN, whose seven bits are all ones, adding 1
  // carries into the top bit of the float16's exponent, which makes that a NaN too.
  const unsigned bits = word >> 8 * i, magnitude = (bits & 0x7F) << 7;
  return 256 * to_float<Float16>((bits & 0x80) << 8 | magnitude | (magnitude + 0x80) & 0x4000);
#endif
}
