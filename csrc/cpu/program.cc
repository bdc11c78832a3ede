#include "cpu/program.h"

#include <string>

namespace jax_attn::cpu {
namespace {

#define AS_COUNT(enumerator, name, inputs) inputs,
constexpr int kInputs[] = {JAX_ATTN_OPERATIONS(AS_COUNT)};
#undef AS_COUNT

constexpr Index kIndexLimit = 1 << 12;  // Register and operand numbers are below this.

// The number of entries that an operand must have to be read by the operation `read`, or 0 if any number will do.
Index expected_entries(const Call& call, Operation read) {
  const Index queries = call.size_of("t"), keys = call.size_of("s");
  if (read == Operation::kPerQuery) return queries;
  if (read == Operation::kPerKey) return keys;
  return read == Operation::kPerDiagonal ? queries + keys - 1 : 0;
}

}  // namespace

Program::Program(const Call& call, const char* name, Permissions permissions) : call(call), queries(call.size_of("t")) {
  const OperandTable code = call.table(name);
  if (!code) return;
  constexpr Index kWords = sizeof(Instruction) / 4;
  require(code.dtype == DType::kInt32 && code.entries % kWords == 0, name, "has the wrong type");
  instructions = {code.row<const Instruction>(0), std::size_t(code.entries / kWords)};

  const auto check = [&](bool condition) { require(condition, name, "has an invalid instruction"); };
  check(instructions.back().operation == Operation::kResult);
  std::vector<bool> is_written(kIndexLimit);
  for (const auto& [operation, type, target, inputs, immediate] : instructions) {
    check(std::size_t(operation) < kOperationNames.size() && type >= Type::kFloat && type <= Type::kUInt);
    for (int i = 0; i < 3; ++i) {
      check(inputs[i] >= 0 && inputs[i] < kIndexLimit &&
            (i < kInputs[int(operation)] ? is_written[inputs[i]] : !inputs[i]));
    }
    check(target >= 0 && target < kIndexLimit);
    registers = std::max<Index>(registers, target + 1);
    if (operation == Operation::kScore || operation == Operation::kStore) {
      check(std::size_t(immediate) < kTileNames.size() && permissions.tiles >> immediate & 1);
      tiles_read |= unsigned(operation == Operation::kScore) << immediate;
    }

    const bool accumulates = operation >= Operation::kAddPerHead && operation <= Operation::kAddEntry;
    accumulates_gradients |= accumulates;
    check(permissions.may_accumulate || !accumulates);
    if (!accumulates && operation != Operation::kResult && operation != Operation::kStore) is_written[target] = true;
    if (operation < Operation::kPerHead || operation > Operation::kAddEntry) continue;

    check(immediate >= 0 && immediate < kIndexLimit);
    const std::string operand = "operand_" + std::to_string(immediate),
                      argument = accumulates ? "d_" + operand : operand;
    call.require_present(operand.c_str());
    call.require_present(argument.c_str());
    const OperandTable table = call.table(argument.c_str());
    const int distance = int(Operation::kAddPerHead) - int(Operation::kPerHead);
    const Index entries = expected_entries(call, Operation(int(operation) - accumulates * distance));
    require(table.dtype == DType::kFloat32 ||
                (!accumulates && (table.dtype == DType::kInt32 || table.dtype == DType::kUInt32)),
            argument, "has the wrong dtype");
    require(entries == 0 || table.entries == entries || (table.example_starts && table.entries > entries), argument,
            "has the wrong shape");
    std::vector<OperandTable>& tables = accumulates ? gradients : operands;
    tables.resize(std::max<std::size_t>(tables.size(), immediate + 1));
    tables[immediate] = table;
  }
}

}  // namespace jax_attn::cpu
