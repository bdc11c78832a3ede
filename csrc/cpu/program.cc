#include "cpu/program.h"

#include <string>

namespace jax_attn::cpu {
namespace {

#define AS_COUNT(enumerator, name, inputs) inputs,
constexpr int kInputs[] = {JAX_ATTN_OPERATIONS(AS_COUNT)};
#undef AS_COUNT

constexpr Index kMostNumbers = 1 << 12;  // Of registers, and of operands.

// Of an instruction that reads an operand or adds to its gradient; 0 where any number will do.
Index entries_for(const Call& call, Operation read) {
  if (read == Operation::kPerQuery) return call.queries;
  if (read == Operation::kPerKey) return call.keys;
  return read == Operation::kPerDiagonal ? call.queries + call.keys - 1 : 0;
}

}  // namespace

Program::Program(const Call& call, const char* name, Use use) : queries(call.queries) {
  const Table code = call.table(name);
  if (!code) return;
  constexpr Index kWords = sizeof(Instruction) / 4;
  require(code.dtype == DType::kInt32 && code.entries % kWords == 0, name, "has the wrong type");
  instructions = {code.row<const Instruction>(0), std::size_t(code.entries / kWords)};

  const auto check = [&](bool condition) { require(condition, name, "has an invalid instruction"); };
  check(instructions.back().operation == Operation::kResult);
  std::vector<bool> is_written(kMostNumbers);
  for (const auto& [operation, type, target, inputs, detail] : instructions) {
    check(std::size_t(operation) < kOperationNames.size() && type >= Type::kFloat && type <= Type::kUInt);
    for (int i = 0; i < 3; ++i) {
      check(inputs[i] >= 0 && inputs[i] < kMostNumbers &&
            (i < kInputs[int(operation)] ? is_written[inputs[i]] : !inputs[i]));
    }
    check(target >= 0 && target < kMostNumbers);
    registers = std::max<Index>(registers, target + 1);
    if (operation == Operation::kScore || operation == Operation::kStore) {
      check(std::size_t(detail) < kTileNames.size() && use.tiles >> detail & 1);
      tiles_read |= unsigned(operation == Operation::kScore) << detail;
    }

    const bool adds = operation >= Operation::kAddPerHead && operation <= Operation::kAddEntry;
    has_additions |= adds;
    check(use.may_add || !adds);
    if (!adds && operation != Operation::kResult && operation != Operation::kStore) is_written[target] = true;
    if (operation < Operation::kPerHead || operation > Operation::kAddEntry) continue;

    check(detail >= 0 && detail < kMostNumbers);
    const std::string operand = "operand_" + std::to_string(detail), own = adds ? "d_" + operand : operand;
    call.require_present(operand.c_str());
    call.require_present(own.c_str());
    const Table table = call.table(own.c_str());
    const int distance = int(Operation::kAddPerHead) - int(Operation::kPerHead);
    const Index entries = entries_for(call, Operation(int(operation) - adds * distance));
    require(
        table.dtype == DType::kFloat32 || (!adds && (table.dtype == DType::kInt32 || table.dtype == DType::kUInt32)),
        own, "has the wrong dtype");
    require(entries == 0 || table.entries == entries || (table.firsts && table.entries > entries), own,
            "has the wrong shape");
    std::vector<Table>& tables = adds ? gradients : operands;
    tables.resize(std::max<std::size_t>(tables.size(), detail + 1));
    tables[detail] = table;
  }
}

}  // namespace jax_attn::cpu
