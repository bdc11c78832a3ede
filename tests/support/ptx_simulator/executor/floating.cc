// Floating-point arithmetic, and comparisons of every type.
#include <algorithm>

#include "machine.h"
#include "numbers.h"

namespace simulator {
namespace {

// f64 and the 16-bit types, through double.
void ComputeInDouble(Step& s, const Register& a, const Register& b, const Register& c,
                     double (*f)(double, double, double)) {
  const Opcode& op = s.op;
  const bool relu = op.Has("relu");
  s.Set([&](int lane) {
    u64 result = 0;
    for (int shift = 0; shift < 16 * op.type.count; shift += 16) {
      const auto get = [&](const Register& r) { return Decode(op.type, r[lane] >> shift, op.flush); };
      double value = f(get(a), get(b), get(c));
      if (op.saturate) value = value > 0 ? std::min(value, 1.0) : 0;
      if (relu && value < 0) value = 0;
      result |= Encode(op.type, value, op.rounding, op.flush) << shift;
    }
    return result;
  });
}

// `F` takes three values, and ignores those that the instruction lacks.
template <auto F>
void Floats(Step& s) {
  const int last = s.instruction.operand_count - 1;
  const Register &a = s.In(1), &b = s.In(std::min(2, last)), &c = s.In(std::min(3, last));
  RoundingScope scope(s.op.rounding);
  if (s.op.type.bits != 32)
    return ComputeInDouble(s, a, b, c, [](double x, double y, double z) -> double { return F(x, y, z); });
  const u32 kept = s.op.flush ? 0x80000000 : ~0u;  // Of a subnormal's bits.
  const auto flush = [kept](u32 bits) { return bits & (bits & 0x7f800000 ? ~0u : kept); };
  s.Set([&](int lane) {
    return flush(FloatBits(F(AsFloat(flush(a[lane])), AsFloat(flush(b[lane])), AsFloat(flush(c[lane])))));
  });
  if (!s.op.saturate) return;
  for (int lane : LanesOf{s.active}) {
    const float value = AsFloat(s.Out()[lane]);
    s.Out()[lane] = FloatBits(value > 0 ? std::min(value, 1.0f) : 0);
  }
}

// f32x2, which sm_100 added.
template <auto F>
void FloatPairs(Step& s) {
  const Register &a = s.In(1), &b = s.In(2), &c = s.In(s.instruction.operand_count - 1);
  const auto flush = [&](u32 bits) { return s.op.flush ? FlushSubnormal(bits) : bits; };
  const auto half = [&](int lane, int shift) {
    const auto get = [&](const Register& r) { return AsFloat(flush(r[lane] >> shift)); };
    return u64{flush(FloatBits(F(get(a), get(b), get(c))))} << shift;
  };
  s.Set([&](int lane) { return half(lane, 0) | half(lane, 32); });
}

#define PAIRS(expression) FloatPairs<[](float a, float b, float c) { return (expression); }>
#define FLOATS(expression) Floats<[](auto a, auto b, auto c) -> decltype(a) { return (expression); }>

// A NaN loses to a number, and -0 is less than +0.
template <typename T>
T Least(T a, T b) {
  return a != a || b < a || (b == a && std::copysign(T{1}, b) < 0) ? b : a;
}
template <typename T>
T Greatest(T a, T b) {
  return -Least(-a, -b);
}

// tanh.approx promises a relative error of 2^-11, which is coarse enough to show in results. So it errs that much here.
double CoarseTanh(double x) {
  const u64 bits = std::bit_cast<u64>(std::tanh(x)), dropped = (u64{1} << 42) - 1;
  return x != x ? x : std::bit_cast<double>((bits + dropped / 2) & ~dropped);
}

enum Relation { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

u64 Relations(const std::string& name) {
  const std::pair<const char*, int> kNames[] = {{"eq", kEqual},
                                                {"ne", kLess | kGreater},
                                                {"lt", kLess},
                                                {"lo", kLess},
                                                {"le", kLess | kEqual},
                                                {"ls", kLess | kEqual},
                                                {"gt", kGreater},
                                                {"hi", kGreater},
                                                {"ge", kGreater | kEqual},
                                                {"hs", kGreater | kEqual},
                                                {"nu", kLess | kEqual | kGreater},
                                                {"na", kUnordered}};
  for (const auto& [letters, relations] : kNames) {
    if (name[0] == letters[0] && name[1] == letters[1]) return relations | (name.back() == 'u' ? kUnordered : 0);
  }
  Fail(0, "unknown comparison");
}

Mask Compare(Step& s) {
  const Type type = s.op.type;
  const Register &a = s.In(1), &b = s.In(2);
  const u64 wanted = Relations(s.op.parts[1]);
  const auto holds = [wanted](auto x, auto y) -> u64 {
    return (wanted & (x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered)) != 0;
  };
  Register result;
  if (!type.floating()) {
    const i64 bias = type.kind == Type::kSigned ? 0 : INT64_MIN;
    for (int i = 0; i < kLanes; ++i) result[i] = holds(type.Extend(a[i]) ^ bias, type.Extend(b[i]) ^ bias);
  } else if (type.bits == 32 && !s.op.flush) {
    for (int i = 0; i < kLanes; ++i) result[i] = holds(AsFloat(a[i]), AsFloat(b[i]));
  } else {
    for (int i = 0; i < kLanes; ++i) result[i] = holds(Decode(type, a[i], s.op.flush), Decode(type, b[i], s.op.flush));
  }
  return Step::TrueLanes(result);
}

Mask Combine(Step& s, Mask result) {
  if (s.instruction.operand_count < 4) return result;
  const Mask other = s.Predicate(3);
  return s.op.Has("and") ? result & other : s.op.Has("or") ? result | other : result ^ other;
}

void SetPredicate(Step& s) {
  const Mask compared = Compare(s);
  const u64 results[] = {Combine(s, compared), Combine(s, ~compared)};
  for (int i = 0; i < s.operand(0).count; ++i) s.Set([&](u64 lane) { return results[i] >> lane; }, i);
}

void SetValue(Step& s) {
  const Mask result = Combine(s, Compare(s));
  const u64 truth = s.op.types[0].floating() ? FloatBits(1) : ~0u;
  s.Set([&](int lane) { return result >> lane & 1 ? truth : 0; });
}

void TestProperty(Step& s) {
  const std::string& property = s.op.parts[1];
  s.Set([&](int lane) {
    const double x = Decode(s.op.type, s.In(1)[lane]);
    return property == "finite"     ? std::isfinite(x)
           : property == "infinite" ? std::isinf(x)
                                    : std::isnan(x) == (property == "notanumber");
  });
}

// From sm_100, min and max take an optional third source; Floats repeats the last source in its place.
#define ANY ".(f32|f64|b?f16(x2)?)"
#define ROUNDED "(.r[nzmp])?(.ftz)?(.sat)?" ANY
#define COMPARISON ".(eq|ne|lt|le|gt|ge|lo|ls|hi|hs|equ|neu|ltu|leu|gtu|geu|num|nan)(.and|.or|.xor)?(.ftz)?"
#define COMPARED ".([bus](16|32|64)|b?f16|f32|f64)"

const InstructionSet kFloating{
    {"add" ROUNDED, FLOATS(a + b)},
    {"sub" ROUNDED, FLOATS(a - b)},
    {"mul" ROUNDED, FLOATS(a * b)},
    {"(fma|mad).r[nzmp](.ftz)?(.sat|.relu)?" ANY, FLOATS(std::fma(a, b, c))},
    {"add(.rn)?(.ftz)?.f32x2", PAIRS(a + b)},
    {"sub(.rn)?(.ftz)?.f32x2", PAIRS(a - b)},
    {"mul(.rn)?(.ftz)?.f32x2", PAIRS(a * b)},
    {"fma.rn(.ftz)?.f32x2", PAIRS(std::fma(a, b, c))},
    {"div.(r[nzmp]|full)(.ftz)?.f(32|64)", FLOATS(a / b)},
    {"div.approx(.ftz)?.f32", FLOATS(std::abs(b) > 0x1p126f ? a * std::copysign(0.0f, b) : a / b)},
    {"rcp.(r[nzmp]|approx)(.ftz)?.f(32|64)", FLOATS(1 / a)},
    {"sqrt.(r[nzmp]|approx)(.ftz)?.f(32|64)", FLOATS(std::sqrt(a))},
    {"rsqrt.approx(.ftz)?.f(32|64)", FLOATS(1 / std::sqrt(double(a)))},
    {"ex2.approx(.ftz)?.(f32|b?f16(x2)?)", FLOATS(std::exp2(a))},
    {"lg2.approx(.ftz)?.f32", FLOATS(std::log2(a))},
    {"sin.approx(.ftz)?.f32", FLOATS(std::sin(a))},
    {"cos.approx(.ftz)?.f32", FLOATS(std::cos(a))},
    {"tanh.approx.(f32|b?f16(x2)?)", FLOATS(CoarseTanh(a))},
    {"neg(.ftz)?" ANY, FLOATS(-a)},
    {"abs(.ftz)?" ANY, FLOATS(std::abs(a))},
    {"copysign.f(32|64)", FLOATS(std::copysign(b, a))},
    {"min(.ftz)?" ANY, FLOATS(Least(Least(a, b), c))},
    {"max(.ftz)?" ANY, FLOATS(Greatest(Greatest(a, b), c))},
    {"min(.ftz)?.NaN" ANY, FLOATS(a != a || b != b || c != c ? NAN : Least(Least(a, b), c))},
    {"max(.ftz)?.NaN" ANY, FLOATS(a != a || b != b || c != c ? NAN : Greatest(Greatest(a, b), c))},
    {"testp.(finite|infinite|number|notanumber).f(32|64)", TestProperty},
    {"setp" COMPARISON COMPARED, SetPredicate},
    {"set" COMPARISON ".[usf]32" COMPARED, SetValue},
};

}  // namespace
}  // namespace simulator
