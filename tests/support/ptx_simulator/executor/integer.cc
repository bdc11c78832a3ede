// Moves, and integer, bit and predicate arithmetic.
#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

// `F` gets `a` and `b` extended by the opcode's type, and `c` and `d` as they are.
template <auto F>
void Integers(Step& s) {
  const auto source = [&](int i) -> const Register& { return s.In(std::min(i, s.instruction.operand_count - 1)); };
  const Register &a = s.In(1), &b = source(2), &c = source(3), &d = source(4);
  const Type t = s.op.type;
  s.Set([&](int lane) { return F(t, t.Extend(a[lane]), t.Extend(b[lane]), c[lane], d[lane]); });
}

#define INTEGERS(expression) Integers<[](Type t, i64 a, i64 b, u64 c, u64 d) -> u64 { return (expression); }>

bool Signed(Type t) { return t.kind == Type::kSigned; }
bool Less(Type t, i64 a, i64 b) { return Signed(t) ? a < b : u64(a) < u64(b); }
u64 LowBits(u64 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

u64 HighProduct(Type t, i64 a, i64 b) {
  return Signed(t) ? u64(__int128{a} * b >> t.bits) : u64((unsigned __int128){u64(a)} * u64(b) >> t.bits);
}

// One word of a longer multiply-add. madc takes the thread's carry, and .cc sets it.
void MultiplyAddWithCarry(Step& s) {
  for (int lane : LanesOf{s.active}) {
    bool& carry = s.warp.threads[lane].carry;
    const u64 product = u64(u32(s.In(1)[lane])) * u32(s.In(2)[lane]);
    const u64 sum = (s.op.Has("hi") ? product >> 32 : u32(product)) + u32(s.In(3)[lane]) + (s.op.Has("madc") && carry);
    if (s.op.Has("cc")) carry = sum >> 32;
    s.Out()[lane] = u32(sum);
  }
}

// Division by zero does not trap on a GPU. Its result is unspecified.
u64 Quotient(Type t, i64 a, i64 b) { return !b ? -1 : !Signed(t) ? u64(a) / u64(b) : b == -1 ? -a : a / b; }

u64 ShiftRight(Type t, i64 a, u64 count) {
  return Signed(t) ? a >> std::min<u64>(count, 63) : count < 64 ? u64(a) >> count : 0;
}

u64 ExtractField(Type t, i64 a, u8 start, u8 length) {
  if (!length) return 0;
  return Type{t.kind, std::min<int>(length, 64)}.Extend(ShiftRight(t, a, start));
}

u64 InsertField(u64 field, u64 base, u8 start, u8 length) {
  if (start >= 64) return base;
  const u64 mask = LowBits(length) << start;
  return (base & ~mask) | (field << start & mask);
}

u64 Reverse(Type t, u64 a) {
  u64 result = 0;
  for (int i = 0; i < t.bits; ++i) result = result << 1 | (a >> i & 1);
  return result;
}

int HighestBit(Type t, i64 a) { return int(std::bit_width(u64(Signed(t) && a < 0 ? ~a : a))) - 1; }

u64 Permute(u64 bytes, u64 selectors) {
  u64 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u64 selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u64 LookUp(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

// The count of a shift is 32 bits wide whatever the type.
template <auto F>
void Shift(Step& s) {
  const Register &a = s.In(1), &count = s.In(2);
  const Type t = s.op.type;
  s.Set([&](int lane) { return F(t, t.Extend(a[lane]), u64{u32(count[lane])}); });
}

void Move(Step& s) {
  const int outputs = s.operand(0).count, inputs = s.operand(1).count, bits = s.op.type.bits / (outputs * inputs);
  Register value = s.In(1);
  if (s.operand(1).negated) Fail(0, "a negated source is not modelled");
  for (int i = 1; i < inputs; ++i) {
    const Register& part = s.In(1, i);
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = (value[lane] & LowBits(i * bits)) | part[lane] << i * bits;
  }
  s.Assign(value);
  for (int i = 1; i < outputs; ++i) s.Set([&](int lane) { return value[lane] >> i * bits; }, i);
}

// and, or and xor of predicates, whose sources may be negated.
void Logic(Step& s) {
  const Mask a = s.Predicate(1), b = s.Predicate(2);
  const char letter = s.op.parts[0][0];
  const u64 result = letter == 'a' ? a & b : letter == 'o' ? a | b : a ^ b;
  s.Set([&](u64 lane) { return result >> lane; });
}

void Select(Step& s) {
  const Register &a = s.In(1), &b = s.In(2), &c = s.In(3);
  const u64 negated = s.operand(3).negated;
  s.Set([&](int lane) { return b[lane] ^ ((a[lane] ^ b[lane]) & -((c[lane] ^ negated) & 1)); });
}

u64 DotProduct(const Opcode& op, u64 a, u64 b, u64 sum) {
  const int count = op.Has("dp4a") ? 4 : 2;
  const Type left{op.types[0].kind, 32 / count}, right{op.types[1].kind, 8};
  if (op.Has("hi")) b >>= 16;
  for (int i = 0; i < count; ++i) sum += left.Extend(a >> i * left.bits) * right.Extend(b >> i * 8);
  return sum;
}

#define NUMBER ".[us](16|32|64)"
#define BITS ".b(16|32|64)"

const InstructionSet kInteger{
    {"mov.(pred|[bus](16|32|64)|f32|f64)", Move},
    {"selp.([bus](16|32|64)|f32|f64)", Select},
    {"add" NUMBER, INTEGERS(a + b)},
    {"sub" NUMBER, INTEGERS(a - b)},
    {"mul.(lo|wide)" NUMBER, INTEGERS(a * b)},
    {"mad.(lo|wide)" NUMBER, INTEGERS(a * b + c)},
    {"mul.hi" NUMBER, INTEGERS(HighProduct(t, a, b))},
    {"mad.hi" NUMBER, INTEGERS(HighProduct(t, a, b) + c)},
    {"(mad.(lo|hi).cc|madc.(lo|hi)(.cc)?).u32", MultiplyAddWithCarry},
    {"mul24.lo.[us]32", INTEGERS((Type{t.kind, 24}.Extend(a) * Type{t.kind, 24}.Extend(b)))},
    {"div" NUMBER, INTEGERS(Quotient(t, a, b))},
    {"rem" NUMBER, INTEGERS(b ? a - Quotient(t, a, b) * b : -1)},
    {"neg.s(16|32|64)", INTEGERS(-a)},
    {"abs.s(16|32|64)", INTEGERS(a < 0 ? -a : a)},
    {"min" NUMBER, INTEGERS(Less(t, a, b) ? a : b)},
    {"max" NUMBER, INTEGERS(Less(t, a, b) ? b : a)},
    {"min.relu.s32", INTEGERS(std::max<i64>(std::min(a, b), 0))},
    {"max.relu.s32", INTEGERS(std::max<i64>(std::max(a, b), 0))},
    {"sad" NUMBER, INTEGERS(c + (Less(t, a, b) ? b - a : a - b))},
    {"(dp4a|dp2a.lo|dp2a.hi).[us]32.[us]32",
     [](Step& s) { s.Set([&](int i) { return DotProduct(s.op, s.In(1)[i], s.In(2)[i], s.In(3)[i]); }); }},
    {"and" BITS, INTEGERS(a & b)},
    {"or" BITS, INTEGERS(a | b)},
    {"xor" BITS, INTEGERS(a ^ b)},
    {"(and|or|xor).pred", Logic},
    {"not(.pred|" BITS ")", INTEGERS(~a)},
    {"cnot" BITS, INTEGERS(!a)},
    {"lop3.b32", INTEGERS(LookUp(a, b, c, d))},
    {"shl" BITS, Shift<[](Type, u64 a, u64 count) { return count < 64 ? a << count : 0; }>},
    {"shr.[bus](16|32|64)", Shift<ShiftRight>},
    {"shf.l.wrap.b32", INTEGERS(u64(b << 32 | a) << (c & 31) >> 32)},
    {"shf.r.wrap.b32", INTEGERS(u64(b << 32 | a) >> (c & 31))},
    {"shf.l.clamp.b32", INTEGERS(u64(b << 32 | a) << std::min<u32>(c, 32) >> 32)},
    {"shf.r.clamp.b32", INTEGERS(u64(b << 32 | a) >> std::min<u32>(c, 32))},
    {"bfe.[us](32|64)", INTEGERS(ExtractField(t, a, b, c))},
    {"bfi.b(32|64)", INTEGERS(InsertField(a, b, c, d))},
    {"bmsk.clamp.b32", INTEGERS(a < 32 ? LowBits(b) << a : 0)},
    {"bmsk.wrap.b32", INTEGERS(LowBits(b & 31) << (a & 31))},
    {"prmt.b32", INTEGERS(Permute(b << 32 | a, c))},
    {"popc.b(32|64)", INTEGERS(std::popcount(u64(a)))},
    {"clz.b(32|64)", INTEGERS(t.bits - std::bit_width(u64(a)))},
    {"brev.b(32|64)", INTEGERS(Reverse(t, a))},
    {"bfind.[us](32|64)", INTEGERS(HighestBit(t, a))},
    {"bfind.shiftamt.[us](32|64)", INTEGERS(HighestBit(t, a) < 0 ? -1 : t.bits - 1 - HighestBit(t, a))},
};

}  // namespace
}  // namespace simulator
