// A decoded kernel, and the table that gives each opcode its handler.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace simulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

using Mask = u32;  // One bit for each lane.
constexpr int kLanes = 32;
constexpr Mask kAllLanes = ~0u;

// for (int lane : LanesOf{mask})
struct LanesOf {
  Mask mask;
  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const LanesOf&) const = default;
};

// A register of any type. Bits above the type's width are unspecified, so every reader drops them.
struct alignas(64) Register {
  u64 lanes[kLanes];
  u64& operator[](int lane) { return lanes[lane]; }
  u64 operator[](int lane) const { return lanes[lane]; }
  void Fill(u64 value) {
    for (u64& lane : lanes) lane = value;
  }
};

// The first registers, in the order of SPECIAL_REGISTERS in ptx.py.
enum Special {
  kSink,
  kTid,
  kNtid = kTid + 3,
  kCtaid = kNtid + 3,
  kNctaid = kCtaid + 3,
  kLaneId = kNctaid + 3,
  kWarpId,
  kLanesBelow,
  kLanesUpTo,
  kLanesAbove,
  kLanesFrom,
  kDynamicSharedBytes,
  kClockHigh,  // It stands still, so a hang is reported as one and never as a kernel's own trap.
  kSpecialCount
};

// A generic address has its space in the top byte, which is zero in host addresses.
enum class Space { kGlobal, kShared, kLocal, kParameter, kConstant, kGeneric };
constexpr int kSpaceShift = 56;

enum class Rounding { kNearest, kZero, kDown, kUp };

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kBfloat } kind = kUnsigned;
  int bits = 32;  // Of one element.
  int count = 1;  // 2 in f16x2 and bf16x2.

  bool floating() const { return kind >= kFloat; }
  int bytes() const { return bits * count / 8; }
  // Extends the low bits to 64, by sign or by zeros. Has no branch, so that loops over lanes vectorise.
  i64 Extend(u64 value) const {
    const u64 sign = u64{kind == kSigned} << (bits * count - 1);
    return ((value & (~u64{0} >> (64 - bits * count))) ^ sign) - sign;
  }
};

struct Step;
using Handler = void (*)(Step&);

// The modifiers of one whole opcode.
struct Opcode {
  Opcode(std::string text, Handler handler);
  bool Has(std::string_view modifier) const;

  Handler handler;
  std::vector<std::string> parts;
  std::vector<Type> types;
  Type type;                      // The last of them.
  Space space = Space::kGeneric;  // The first that is named.
  Rounding rounding = Rounding::kNearest;
  int vector = 1;
  int n = 0, k = 0;  // Of a matrix shape.
  bool flush = false, saturate = false;
  bool strong = false, acquire = false, release = false, noncoherent = false;
  bool is_move = false, is_wgmma = false;
};

// A register, a vector of them, or an address and its coordinates. Constant i is the register ~i.
struct Operand {
  int* registers;
  int count;
  bool negated, is_predicate;
  i64 displacement;
};

struct Instruction {
  const Opcode* opcode;
  const Operand* operands;
  int operand_count;
  int guard;  // kSink if there is none.
  bool guard_negated;
  bool writes;  // Whether the first operand is a destination.
  bool labelled;
};

struct Program {
  Program(const i64* words, std::string_view opcode_texts);

  std::vector<Opcode> opcodes;
  std::vector<Instruction> instructions;
  std::vector<Register> constants;
  int registers;

 private:
  void ReuseRegisters();
  std::vector<Operand> operands_;
  std::vector<int> operand_registers_;
};

// `pattern` must match a whole opcode. A dot stands for itself, and the rest is a Python regular expression.
struct Definition {
  const char* pattern;
  Handler handler;
};
std::vector<Definition>& Definitions();

// Each file of instructions ends with one of these.
struct InstructionSet {
  InstructionSet(std::initializer_list<Definition> definitions);
};

}  // namespace simulator
