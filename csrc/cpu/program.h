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

// The tiles that a "score" reads and a "store" writes. Those with tangents lie as `Directions` numbers them.
// clang-format off
inline constexpr std::array kTileNames = {
    "score",    "t1_score",    "t2_score",   "t2_t1_score",
    "product",  "t1_product",  "t2_product", "t2_t1_product",
    "addend",   "t1_addend",   "t2_addend",
    "gradient", "t1_gradient", "d_product",  "t1_d_product", "t1_d_addend"};
// clang-format on
enum TileNumber {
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
  Type type;                       // Of its first input.
  std::int32_t target, inputs[3];  // Registers.
  std::int32_t detail;             // A literal's bits, a tile's number, or an operand's.
};

// Checked, so that it can touch no memory but its registers, tiles and operands.
struct Program {
  // What a kernel gives it: a bit for each tile, and whether it may add to gradients.
  struct Use {
    unsigned tiles = 0;
    bool may_add = false;
  };

  // Operand n is the argument operand_n. A call without the argument `name` gives an empty program.
  Program(const Call& call, const char* name, Use use);

  explicit operator bool() const { return !instructions.empty(); }

  bool reads(int tile) const { return tiles_read >> tile & 1; }

  std::span<const Instruction> instructions;
  std::vector<Table> operands, gradients;  // Null where no instruction names them.
  Index queries, registers = 0;
  unsigned tiles_read = 0;
  bool has_additions = false;
};

}  // namespace jax_attn::cpu
