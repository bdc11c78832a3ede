// How the lanes of a warp hold 16 rows of a matrix. mma.sync and wgmma agree on it.
#pragma once

#include <algorithm>
#include <cmath>

#include "machine.h"
#include "numbers.h"

namespace simulator {

// Unpacks `count` words, each of two 16-bit elements or one tf32, of which the hardware ignores the low 13 bits.
template <typename Word>
void Unpack(Type type, const Word* words, int count, float* values) {
  if (type.bits == 32) {
    for (int i = 0; i < count; ++i) values[i] = AsFloat(words[i] & ~0x1fffu);
  } else if (type.kind == Type::kBfloat) {
    for (int i = 0; i < count; ++i)
      values[2 * i] = FromBfloat(words[i]), values[2 * i + 1] = FromBfloat(words[i] >> 16);
  } else {
    for (int i = 0; i < count; ++i) values[2 * i] = FromHalf(words[i]), values[2 * i + 1] = FromHalf(words[i] >> 16);
  }
}

// Four neighbouring lanes hold 16 bytes of a row. Odd registers hold rows 8 to 15, and the second pair the next 16
// bytes.
inline void UnpackA(const Step& s, const Warp& warp, int operand, Type type, float (&a)[16][16]) {
  for (int j = 0; j < s.operand(operand).count; ++j) {
    float values[64];
    Unpack(type, s.Read(warp, operand, j).lanes, kLanes, values);
    for (int row = 0; row < 8; ++row) {
      if (type.bits == 32) {
        std::memcpy(&a[row + 8 * (j & 1)][4 * (j >> 1)], values + 4 * row, 16);
      } else {
        std::memcpy(&a[row + 8 * (j & 1)][8 * (j >> 1)], values + 8 * row, 32);
      }
    }
  }
}

// As tensor cores add: each term loses the bits beyond 24 below the largest one's first, and the sum is cut to a float.
inline float TruncatedSum(float start, const float* a, const float* b, int stride, int depth) {
  double terms[17] = {start}, largest = std::abs(start), total = start;
  for (int k = 0; k < depth; ++k) {
    total += terms[k + 1] = double(a[k]) * b[k * stride];
    largest = std::max(largest, std::abs(terms[k + 1]));
  }
  if (!std::isfinite(total) || largest == 0) return total;
  const double unit = std::ldexp(1.0, std::ilogb(largest) - 23), units = 1 / unit;
  total = 0;
  for (double term : terms) total += i64(term * units) * unit;
  const float nearest = total;
  return std::abs(nearest) > std::abs(total) ? std::nextafter(nearest, 0.0f) : nearest;
}

// Adds a 16 x 8 tile of the product to the four accumulator registers that hold it. `b` has `stride` floats in a row.
// Register i of lane 4g + t holds row g + 8 (i / 2) and column 2t + i % 2.
inline void MultiplyTile(const float (&a)[16][16], const float* b, int stride, int depth, const Register* const (&c)[4],
                         Register* const (&d)[4], bool truncates) {
  for (int i = 0; truncates && i < 4; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float *row = a[lane / 4 + 8 * (i / 2)], *column = b + lane % 4 * 2 + i % 2;
      (*d[i])[lane] = FloatBits(TruncatedSum(AsFloat((*c[i])[lane]), row, column, stride, depth));
    }
  }
  if (truncates) return;
  using Row = float __attribute__((vector_size(32)));
  for (int half = 0; half < 2; ++half) {
    Row sums[8] = {};
    for (int k = 0; k < depth; ++k) {
      Row row;
      std::memcpy(&row, b + k * stride, sizeof row);
#pragma GCC unroll 8
      for (int g = 0; g < 8; ++g) sums[g] += a[8 * half + g][k] * row;
    }
    float flat[64];
    std::memcpy(flat, sums, sizeof flat);
    Register even, odd;
    for (int lane = 0; lane < kLanes; ++lane) {
      even[lane] = FloatBits(AsFloat((*c[2 * half])[lane]) + flat[2 * lane]);
      odd[lane] = FloatBits(AsFloat((*c[2 * half + 1])[lane]) + flat[2 * lane + 1]);
    }
    *d[2 * half] = even;
    *d[2 * half + 1] = odd;
  }
}

}  // namespace simulator
