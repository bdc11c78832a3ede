// A user's function, as instructions for kernels/interpreter.h. jax_attn/_problem/program gives them their meaning, and
// jax_attn/_backends/cpu_programs.py assembles them.
#pragma once

#include <array>
#include <vector>

#include "cpu/call.h"

namespace jax_attn::cpu {

// Each with the number of its inputs. Exported programs hold their places in this list, so new ones go at its end.
// clang-format off
#define JAX_ATTN_OPERATIONS(X)                                                                                       \
  X(Result, "result", 1) X(Literal, "literal", 0) X(Score, "score", 0) X(Cotangent, "cotangent", 0)                  \
  X(PerHead, "per_head", 0) X(PerQuery, "per_query", 0) X(PerKey, "per_key", 0) X(PerDiagonal, "per_diagonal", 0)    \
  X(Entry, "entry", 1)                                                                                               \
  X(AddPerHead, "add_per_head", 1) X(AddPerQuery, "add_per_query", 1) X(AddPerKey, "add_per_key", 1)                 \
  X(AddPerDiagonal, "add_per_diagonal", 1) X(AddEntry, "add_entry", 2)                                               \
  X(Add, "add", 2) X(Sub, "sub", 2) X(Mul, "mul", 2) X(Div, "div", 2) X(Rem, "rem", 2) X(Neg, "neg", 1)              \
  X(Abs, "abs", 1) X(Min, "min", 2) X(Max, "max", 2)                                                                 \
  X(Eq, "eq", 2) X(Ne, "ne", 2) X(Lt, "lt", 2) X(Le, "le", 2) X(Select, "select", 3)                                 \
  X(And, "and", 2) X(Or, "or", 2) X(Xor, "xor", 2) X(ShiftLeft, "shift_left", 2)                                     \
  X(ShiftRightArithmetic, "shift_right_arithmetic", 2) X(ShiftRightLogical, "shift_right_logical", 2)                \
  X(ToFloat, "to_float", 1) X(ToInt, "to_int", 1) X(ToUInt, "to_uint", 1) X(ToBFloat16, "to_bfloat16", 1)            \
  X(ToFloat16, "to_float16", 1)                                                                                      \
  X(Floor, "floor", 1) X(Round, "round", 1) X(Sqrt, "sqrt", 1) X(Exp, "exp", 1) X(Log, "log", 1) X(Tanh, "tanh", 1)  \
  X(Sin, "sin", 1) X(Cos, "cos", 1)
// clang-format on

#define AS_ENUMERATOR(enumerator, name, inputs) k##enumerator,
#define AS_NAME(enumerator, name, inputs) name,
enum class Operation : std::int32_t { JAX_ATTN_OPERATIONS(AS_ENUMERATOR) };
inline constexpr std::array kOperationNames = {JAX_ATTN_OPERATIONS(AS_NAME)};
#undef AS_ENUMERATOR
#undef AS_NAME

// Booleans are the integers 0 and 1.
enum class Type : std::int32_t { kFloat, kInt, kUInt };

struct Instruction {
  Operation operation;
  Type type;                       // Of its first input.
  std::int32_t target, inputs[3];  // Registers.
  std::int32_t detail;             // A literal's bits, or an operand's number.
};

// Checked, so that it can touch no memory but its registers and operands.
struct Program {
  // What it is for, which decides what it may read.
  enum class Use { kMask, kScores, kGradients };

  // Operand n is the argument mask_mod_n or score_mod_n. A call without the argument `name` gives an empty program.
  Program(const Call& call, const char* name, Use use);

  explicit operator bool() const { return !instructions.empty(); }

  std::span<const Instruction> instructions;
  std::vector<Table> operands, gradients;  // Null where no instruction names them.
  Index queries, registers = 0;
  bool reads_scores = false, has_additions = false;
};

}  // namespace jax_attn::cpu
