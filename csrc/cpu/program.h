// A user's function, as instructions for kernels/interpreter.h. jax_attn/_mods defines their meaning, and
// jax_attn/_backends/cpu/programs.py assembles them.
#pragma once

#include <array>
#include <vector>

#include "cpu/call.h"

namespace jax_attn::cpu {

// X(enumerator, name, number of inputs). Exported programs store indices into this list, so add new operations at the
// end.
// clang-format off
#define JAX_ATTN_OPERATIONS(X)                                                                                       \
  X(Result, "result", 1) X(Literal, "literal", 0) X(Score, "score", 0) X(Store, "store", 1)                          \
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

// The tiles that the operation "score" reads and "store" writes. A tile's tangents follow it in `DirectionSet` order.
// clang-format off
inline constexpr std::array kTileNames = {
    "score",    "t1_score",    "t2_score",   "t2_t1_score",
    "product",  "t1_product",  "t2_product", "t2_t1_product",
    "addend",   "t1_addend",   "t2_addend",
    "gradient", "t1_gradient", "d_product",  "t1_d_product", "t1_d_addend"};
// clang-format on
enum ProgramTile {
  kScoreTile = 0,
  kProductTile = 4,
  kAddendTile = 8,
  kGradientTile = 11,
  kProductGradientTile = 13,
  kAddendGradientTile = 15
};

// Booleans are the integers 0 and 1.
enum class Type : std::int32_t { kFloat, kInt, kUInt };

struct Instruction {
  Operation operation;
  Type type;                       // The type of the first input.
  std::int32_t target, inputs[3];  // Register numbers.
  std::int32_t immediate;          // A literal's bits, a tile's number or an operand's number.
};

// A validated program: it can touch no memory but its registers, tiles and operands.
struct Program {
  // What the kernel allows: a bit for each tile that it provides, and whether the program may accumulate gradients.
  struct Permissions {
    unsigned tiles = 0;
    bool may_accumulate = false;
  };

  // Reads the instructions from the argument `name`, and operand n from `operand_n`. Without `name` the program is
  // empty.
  Program(const Call& call, const char* name, Permissions permissions);

  explicit operator bool() const { return !instructions.empty(); }

  bool reads(int tile) const { return tiles_read >> tile & 1; }

  const Call& call;
  std::span<const Instruction> instructions;
  // Indexed by operand number. An entry that no instruction uses is null.
  std::vector<OperandTable> operands, gradients;
  Index queries, registers = 0;
  unsigned tiles_read = 0;
  bool accumulates_gradients = false;
};

}  // namespace jax_attn::cpu
