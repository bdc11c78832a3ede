// Runs the extension's own AMX machine code on a processor without AMX. Each tile instruction raises SIGILL there, and
// the handler decodes it and hands it to a `TileUnit`.
#include <signal.h>
#include <ucontext.h>

#include <atomic>

#include "tile_unit.h"

namespace {

thread_local TileUnit unit;
std::atomic<long> products, configured_threads;
struct sigaction earlier_action;

// The registers in the order of their encodings.
constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

// An instruction with a three-byte VEX prefix, an opcode and a ModRM byte.
struct Instruction {
  int prefix, opcode, reg, rm, vvvv, length = 5;
  bool has_memory;
  std::int64_t base = 0, index = 0;  // The base includes the displacement, and the index its scale.

  Instruction(const std::uint8_t* code, const greg_t* registers)
      : prefix(code[2] & 3), opcode(code[3]), reg(code[4] >> 3 & 7), rm(code[4] & 7), vvvv(~code[2] >> 3 & 15) {
    const int mod = code[4] >> 6, high_index = ~code[1] >> 3 & 8, high_base = ~code[1] >> 2 & 8;
    if (!(has_memory = mod != 3)) return;
    int base_number = rm;
    if (rm == 4) {
      const int sib = code[length++], index_number = (sib >> 3 & 7) | high_index;
      if (index_number != 4) index = registers[kRegisters[index_number]] << (sib >> 6);
      base_number = sib & 7;
    }
    const bool lacks_base = mod == 0 && base_number == 5;
    std::int32_t displacement = mod == 1 ? std::int8_t(code[length++]) : 0;
    if (mod == 2 || lacks_base) std::memcpy(&displacement, code + length, 4), length += 4;
    base = displacement;
    if (!lacks_base) base += registers[kRegisters[base_number | high_base]];
    if (lacks_base && rm == 5) base += reinterpret_cast<std::int64_t>(code + length);
  }
};

void emulate(int, siginfo_t*, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const std::uint8_t*>(registers[REG_RIP]);
  TileUnit::require(code[0] == 0xC4 && (code[1] & 0x9F) == 0x82 && (code[2] & 0x84) == 0, "not a tile instruction");
  const Instruction x(code, registers);
  enum { kNone, k66, kF3, kF2 };
  const auto is = [&](int prefix, int opcode, bool has_memory) {
    return x.prefix == prefix && x.opcode == opcode && x.has_memory == has_memory;
  };
  configured_threads -= unit.is_configured();
  if (is(kNone, 0x49, true)) {
    unit.configure(reinterpret_cast<const void*>(x.base + x.index));
  } else if (is(kNone, 0x49, false)) {
    unit.release();
  } else if (is(kF2, 0x49, false)) {
    unit.zero(x.reg);
  } else if (is(kF2, 0x4B, true)) {
    unit.load(x.reg, reinterpret_cast<const void*>(x.base), x.index);
  } else if (is(kF3, 0x4B, true)) {
    unit.store(x.reg, reinterpret_cast<void*>(x.base), x.index);
  } else {
    TileUnit::require(is(kF3, 0x5C, false), "an unknown tile instruction");
    unit.multiply_add(x.reg, x.rm, x.vvvv), ++products;
  }
  configured_threads += unit.is_configured();
  registers[REG_RIP] += x.length;
}

}  // namespace

extern "C" {

void start() {
  struct sigaction action = {};
  action.sa_sigaction = emulate, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &earlier_action);
}

void stop() { sigaction(SIGILL, &earlier_action, nullptr); }
long count_products() { return products; }
long count_configured_threads() { return configured_threads; }
}
