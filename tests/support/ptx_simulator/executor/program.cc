// Reads the words that program.py writes.
#include "program.h"

#include <cstdio>
#include <cstdlib>

namespace simulator {
namespace {

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (char c : text) c == separator ? (void)parts.emplace_back() : parts.back().push_back(c);
  return parts;
}

bool ParseType(const std::string& part, Type& type) {
  if (part == "pred") return type = {Type::kUnsigned, 1}, true;
  const size_t digit = part.find_first_of("123456789");
  if (digit == std::string::npos) return false;
  const std::string letters = part.substr(0, digit);
  type = {Type::kUnsigned, std::atoi(&part[digit]), part.ends_with("x2") ? 2 : 1};
  if (letters == "s") type.kind = Type::kSigned;
  if (letters == "f" || letters == "tf") type.kind = Type::kFloat;
  if (letters == "bf") type.kind = Type::kBfloat;
  return type.kind != Type::kUnsigned || letters == "u" || letters == "b";
}

}  // namespace

std::vector<Definition>& Definitions() {
  static std::vector<Definition> definitions;
  return definitions;
}

InstructionSet::InstructionSet(std::initializer_list<Definition> definitions) {
  Definitions().insert(Definitions().end(), definitions);
}

Opcode::Opcode(std::string text, Handler handler) : handler(handler), parts(Split(text, '.')) {
  for (const std::string& part : parts) {
    if (Type parsed; ParseType(part, parsed)) types.push_back(type = parsed);
    std::sscanf(part.c_str(), "v%d", &vector);
    std::sscanf(part.c_str(), "m%*dn%dk%d", &n, &k);
    const char* const spaces[] = {"global", "shared", "local", "param", "const"};
    for (int i = 0; i < 5; ++i) {
      if (space == Space::kGeneric && part.starts_with(spaces[i])) space = Space(i);
    }
  }
  if (Has("rz") || Has("rzi")) rounding = Rounding::kZero;
  if (Has("rm") || Has("rmi")) rounding = Rounding::kDown;
  if (Has("rp") || Has("rpi")) rounding = Rounding::kUp;
  flush = Has("ftz");
  saturate = Has("sat");
  acquire = Has("acquire") || Has("acq_rel");
  release = Has("release") || Has("acq_rel");
  strong = acquire || release || Has("relaxed") || Has("volatile");
  noncoherent = Has("nc");
  is_move = Has("mov");
  is_wgmma = Has("mma_async");
}

bool Opcode::Has(std::string_view modifier) const {
  for (const std::string& part : parts) {
    if (part == modifier) return true;
  }
  return false;
}

Program::Program(const i64* words, std::string_view opcode_texts) {
  registers = *words++;
  constants.resize(*words++);
  for (Register& constant : constants) constant.Fill(*words++);
  const std::vector<std::string> texts = Split(opcode_texts, ' ');
  for (i64 i = 0, count = *words++; i < count; ++i) opcodes.emplace_back(texts[i], Definitions()[*words++].handler);
  instructions.resize(*words++);
  for (Instruction& instruction : instructions) {
    instruction.opcode = &opcodes[*words++];
    instruction.labelled = *words++;
    instruction.writes = *words++;
    instruction.guard = *words++;
    instruction.guard_negated = *words++;
    instruction.operand_count = *words++;
    for (int i = 0; i < instruction.operand_count; ++i) {
      Operand& operand = operands_.emplace_back();
      operand.displacement = *words++;
      operand.negated = *words++;
      operand.is_predicate = *words++;
      operand.count = *words++;
      for (int j = 0; j < operand.count; ++j) operand_registers_.push_back(*words++);
    }
  }
  // The vectors have stopped growing, so pointers into them now last.
  int* next_register = operand_registers_.data();
  for (Operand& operand : operands_) operand.registers = next_register, next_register += operand.count;
  Operand* next_operand = operands_.data();
  for (Instruction& instruction : instructions) {
    instruction.operands = next_operand;
    next_operand += instruction.operand_count;
  }
  ReuseRegisters();
}

// Compilers give every value a register of its own, which for a warp is megabytes. Values that live and die between
// two labels share registers here, so that a warp's state stays in the host's cache.
void Program::ReuseRegisters() {
  struct Use {
    int first = -1, last = -1, renamed = -1;
    bool temporary = false;
  };
  std::vector<Use> uses(registers);
  const auto for_each_register = [](Instruction& instruction, auto visit) {
    if (instruction.guard >= kSpecialCount) visit(instruction.guard, false);
    for (int i = instruction.operand_count - 1; i >= 0; --i) {  // Sources first.
      for (int j = 0; j < instruction.operands[i].count; ++j) {
        int& index = instruction.operands[i].registers[j];
        if (index >= kSpecialCount) visit(index, i == 0 && instruction.writes && instruction.guard == kSink);
      }
    }
  };
  int last_label = 0;
  for (int pc = 0; pc < int(instructions.size()); ++pc) {
    if (instructions[pc].labelled) last_label = pc;
    for_each_register(instructions[pc], [&](int index, bool overwritten) {
      Use& use = uses[index];
      if (use.first < 0) use.first = pc, use.temporary = overwritten;
      // wgmma holds on to its registers after it has been issued.
      if (use.first < last_label || instructions[pc].opcode->is_wgmma) use.temporary = false;
      use.last = pc;
    });
  }
  std::vector<int> free, dying;
  registers = kSpecialCount;
  for (int pc = 0; pc < int(instructions.size()); ++pc) {
    for_each_register(instructions[pc], [&](int& index, bool) {
      Use& use = uses[index];
      if (use.renamed < 0 && use.temporary && !free.empty()) use.renamed = free.back(), free.pop_back();
      if (use.renamed < 0) use.renamed = registers++;
      index = use.renamed;
      if (use.temporary && use.last == pc) dying.push_back(index), use.temporary = false;
    });
    free.insert(free.end(), dying.begin(), dying.end());
    dying.clear();
  }
}

}  // namespace simulator
