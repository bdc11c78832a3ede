// cvt.
#include <algorithm>

#include "machine.h"
#include "numbers.h"

namespace simulator {
namespace {

double RoundToInteger(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kZero:
      return std::trunc(value);
    case Rounding::kDown:
      return std::floor(value);
    case Rounding::kUp:
      return std::ceil(value);
    default:
      return std::copysign(value - std::remainder(std::isinf(value) ? 0 : value, 1.0), value);
  }
}

__int128 Clamp(__int128 value, Type type) {
  const __int128 range = __int128{1} << type.bits, least = type.kind == Type::kSigned ? -range / 2 : 0;
  return std::clamp(value, least, least + range - 1);
}

__int128 Integer(Type type, u64 bits) {
  return type.kind == Type::kSigned ? __int128{type.Extend(bits)} : __int128{u64(type.Extend(bits))};
}

u64 FloatToInteger(const Opcode& op, u64 bits) {
  const Type to = op.types[0], from = op.type;
  const double value = Decode(from, bits, op.flush);
  if (value != value) return to.bits == 64 || from.bits == 64 ? to.Extend(u64{1} << (to.bits - 1)) : 0;
  return Clamp(__int128(std::clamp(RoundToInteger(value, op.rounding), -0x1p65, 0x1p65)), to);
}

u64 IntegerToFloat(const Opcode& op, u64 bits) {
  const Type to = op.types[0];
  volatile __int128 value = Integer(op.type, bits);  // Volatile keeps the conversion inside the rounding scope.
  volatile double rounded;
  {
    RoundingScope scope(op.rounding);
    if (to.bits == 32) {
      rounded = value < 0 ? float(i64(value)) : float(u64(value));
    } else {
      rounded = value < 0 ? double(i64(value)) : double(u64(value));
    }
  }
  return Encode(to, rounded, op.rounding);
}

void BetweenIntegers(Step& s) {
  const Type to = s.op.types[0], from = s.op.type;
  const Register& a = s.In(1);
  if (s.op.saturate) return s.Set([&](int lane) { return u64(Clamp(Integer(from, a[lane]), to)); });
  s.Set([&](int lane) { return to.Extend(from.Extend(a[lane])); });
}

void BetweenFloats(Step& s) {
  const Opcode& op = s.op;
  const Type to = op.types[0], from = op.type;
  const bool integral = op.Has("rni") || op.Has("rzi") || op.Has("rmi") || op.Has("rpi");
  const bool relu = op.Has("relu"), finite = op.Has("satfinite");
  const Register &high = s.In(1), &low = s.In(to.count);
  const bool plain = op.rounding == Rounding::kNearest && !(integral || relu || finite || op.saturate || op.flush);
  if (plain && from.bits == 32 && to.bits == 16) {
    const auto pack = [&](auto round) {
      s.Set([&](int lane) { return u32{round(AsFloat(high[lane]))} << 16 | round(AsFloat(low[lane])); });
    };
    return to.kind == Type::kBfloat ? pack([](float x) { return ToBfloat(x); })
                                    : pack([](float x) { return ToHalf(x); });
  }
  const auto convert = [&](u64 bits) {
    double value = Decode(from, bits, op.flush && from.bits == 32);
    if (integral) value = RoundToInteger(value, op.rounding);
    if (op.saturate) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    const u64 result = Encode(to, value, op.rounding, op.flush && to.bits == 32);
    return result - (finite && std::isinf(Decode(to, result)));
  };
  s.Set([&](int lane) { return convert(low[lane]) | (to.count == 2 ? convert(high[lane]) << 16 : 0); });
}

void ToTf32(Step& s) {
  const bool away = s.op.Has("rna"), even = s.op.Has("rn");
  const Register& a = s.In(1);
  s.Set([&](int lane) {
    const u32 bits = a[lane], increment = away ? 0x1000 : even ? 0xfff + (bits >> 13 & 1) : 0;
    return (std::isnan(AsFloat(bits)) ? 0x7fffffff : bits + increment) & ~0x1fffu;
  });
}

// Each byte has a sign, four bits of exponent with a bias of 7, and three of fraction. Seven ones are NaN.
u64 FromE4m3Pair(const Opcode&, u64 bits) {
  const auto widen = [](u32 byte) -> u64 {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float magnitude = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
    return ToHalf((byte & 0x7f) == 0x7f ? NAN : byte & 0x80 ? -magnitude : magnitude);
  };
  return widen(bits >> 8) << 16 | widen(bits);
}

template <u64 (*convert)(const Opcode&, u64)>
void Each(Step& s) {
  const Register& a = s.In(1);
  s.Set([&](int lane) { return convert(s.op, a[lane]); });
}

#define INTEGER ".[us](8|16|32|64)"
#define FLOAT ".(f16|bf16|f32|f64)"

const InstructionSet kConversions{
    {"cvt(.sat)?" INTEGER INTEGER, BetweenIntegers},
    {"cvt.r[nzmp]i(.ftz)?(.sat)?" INTEGER FLOAT, Each<FloatToInteger>},
    {"cvt.r[nzmp](.ftz)?" FLOAT INTEGER, Each<IntegerToFloat>},
    {"cvt(.r[nzmp]i?)?(.ftz|.sat|.relu|.satfinite)*.(b?f16(x2)?|f32|f64)" FLOAT, BetweenFloats},
    {"cvt.rn.f16x2.e4m3x2", Each<FromE4m3Pair>},
    {"cvt.(rna|rn|rz).tf32.f32", ToTf32},
};

}  // namespace

double Decode(Type type, u64 bits, bool flush) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return AsFloat(flush ? FlushSubnormal(bits) : bits);
  if (flush && !(bits & (type.kind == Type::kBfloat ? 0x7f80 : 0x7c00))) bits &= 0x8000;
  return type.kind == Type::kBfloat ? FromBfloat(bits) : FromHalf(bits);
}

u64 Encode(Type type, double value, Rounding rounding, bool flush) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  const bool half = type.bits == 16 && type.kind == Type::kFloat;
  if (std::isfinite(value) && value != 0) {
    const int fraction_bits = type.bits == 32 ? 23 : half ? 10 : 7, least = half ? -14 : -126;
    const int last_place = std::max(std::ilogb(value), least) - fraction_bits;
    value = std::ldexp(RoundToInteger(std::ldexp(value, -last_place), rounding), last_place);
    const double largest = std::ldexp(2 - std::ldexp(1.0, -fraction_bits), 1 - least);
    const bool outward = rounding == Rounding::kNearest || rounding == (value > 0 ? Rounding::kUp : Rounding::kDown);
    if (std::abs(value) > largest) value = std::copysign(outward ? INFINITY : largest, value);
    if (flush && std::abs(value) < std::ldexp(1.0, least)) value = std::copysign(0.0, value);
  }
  return type.bits == 32 ? FloatBits(value) : half ? ToHalf(value) : ToBfloat(value);
}

}  // namespace simulator
