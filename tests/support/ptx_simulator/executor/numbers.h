// Floating-point formats.
#pragma once

#include <cfenv>
#include <cmath>

#include "program.h"

namespace simulator {

inline float AsFloat(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u32 FloatBits(float value) { return value != value ? 0x7fffffff : std::bit_cast<u32>(value); }
inline u32 FlushSubnormal(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

inline float FromBfloat(u16 bits) { return AsFloat(u32{bits} << 16); }

inline float FromHalf(u16 bits) {
  const u32 magnitude = bits & 0x7fff;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const u32 subnormal = std::bit_cast<u32>(float(int(magnitude)) * 0x1p-24f);
  return AsFloat((magnitude < 0x400 ? subnormal : normal) | u32(bits & 0x8000) << 16);
}

// These two round to nearest, ties to even.
inline u16 ToBfloat(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u16 ToHalf(float value) {
  const u32 bits = std::bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves a last place of 2^-24, which is that of a subnormal half.
  const u32 subnormal = std::bit_cast<u32>(AsFloat(magnitude) + 0.5f) - 0x3f000000;
  const u32 rounded = magnitude >= 143u << 23 ? 0x7c00 : magnitude < 113u << 23 ? subnormal : normal;
  return value != value ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

// One element of any floating-point type, exactly.
double Decode(Type type, u64 bits, bool flush = false);
// And back, with one rounding.
u64 Encode(Type type, double value, Rounding rounding = Rounding::kNearest, bool flush = false);

// Sets the host's rounding mode while it lives.
class RoundingScope {
 public:
  explicit RoundingScope(Rounding rounding) : changed_(rounding != Rounding::kNearest) {
    constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (changed_) std::fesetround(kModes[int(rounding)]);
  }
  ~RoundingScope() {
    if (changed_) std::fesetround(FE_TONEAREST);
  }

 private:
  bool changed_;
};

}  // namespace simulator
