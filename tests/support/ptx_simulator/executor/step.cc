// Operands, convergence and messages.
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace simulator {
namespace {

std::string FormatList(const char* format, va_list arguments) {
  char text[2048];
  std::vsnprintf(text, sizeof text, format, arguments);
  return text;
}

}  // namespace

std::string Format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return text;
}

void Fail(Mask lanes, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Fault fault{lanes, FormatList(format, arguments)};
  va_end(arguments);
  throw fault;
}

std::string DescribeLanes(Mask lanes) {
  if (lanes == kAllLanes) return "all lanes";
  return std::has_single_bit(lanes) ? Format("lane %d", std::countr_zero(lanes)) : Format("lanes 0x%08x", lanes);
}

std::string DescribeAgent(u32 agent, int warps) {
  const int warp = agent / kAgentsPerWarp, own = agent % kAgentsPerWarp;
  if (warp >= warps) return "a bulk load";
  if (own == kWholeWarp) return Format("warp %d", warp);
  if (own == kTensorCores) return Format("a wgmma of warpgroup %d", warp / 4);
  const char* unit = own / kLanes == kThread ? "" : own / kLanes == kCopy ? "a cp.async of " : "a bulk store of ";
  return Format("%swarp %d, lane %d", unit, warp, own % kLanes);
}

Mask Step::TrueLanes(const Register& predicate) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < kLanes; ++lane) lanes |= (predicate.lanes[lane] & 1) << lane;
  return lanes;
}

void Step::Assign(const Register& value, int element) const {
  Register& out = Out(element);
  if (active == kAllLanes) {
    out = value;
  } else {
    for (int lane : LanesOf{active}) out[lane] = value[lane];
  }
}

u32 Step::SharedAddress(int i, int lane) const {
  const u64 address = Address(i, lane);
  if (op.space == Space::kGeneric && Space(address >> kSpaceShift) != Space::kShared) {
    Fail(1u << lane, "the generic address 0x%lx is not in shared memory", address);
  }
  return address;
}

u32 Step::Uniform(int i) const {
  const Register& value = In(i);
  const u32 first = value[std::countr_zero(active)];
  for (int lane : LanesOf{active}) {
    if (u32(value[lane]) != first) Fail(1u << lane, "operand %d differs between the lanes", i + 1);
  }
  return first;
}

void Step::CountBanks(const u32 (&addresses)[kLanes], Mask lanes, int size) const {
  Request::Counters& counters = block.request.counters[pc];
  ++counters.shared_executions;
  counters.excess_wavefronts += ExcessWavefronts(addresses, lanes, size);
}

void Step::Jump(Mask lanes, u32 target) {
  departed |= lanes;
  warp.paths.push_back({target, lanes});
}

bool Step::Gather(Mask lanes) {
  lanes &= warp.knowledge.live;
  if (lanes & ~on_path) return Wait("lanes of its warp that have diverged"), false;
  if (lanes & ~active) Fail(lanes & ~active, "the guard of a warp-wide instruction is false here and true elsewhere");
  return true;
}

bool Step::GatherWarp() {
  if (warp.knowledge.live != kAllLanes) {
    Fail(~warp.knowledge.live, "the instruction needs a whole warp, and these lanes have exited or never ran");
  }
  return Gather(kAllLanes);
}

bool Step::GatherWarpgroup(Handler work) {
  if (!GatherWarp()) return false;
  Warpgroup& group = block.warpgroups[warp.index / 4];
  if (warp.ticket < 0) {
    // Warps with different roles may each have their own copy of one setmaxnreg.
    const Instruction& theirs = block.program.instructions[group.pc];
    const bool same =
        group.pc == pc || (!op.is_wgmma && theirs.opcode == &op && *theirs.operands->registers == index(0, 0));
    if (group.arrived && !same) Fail(0, "its warpgroup has diverged: another warp is at <@%u>", group.pc);
    group.pc = pc;
    ++group.arrived;
    warp.ticket = group.generation;
  }
  if (warp.ticket == group.generation) {
    group.arrived == 4 ? work(*this) : Wait("the other warps of its warpgroup");
    if (outcome == kBlocked) return false;
    group.arrived = 0;
    ++group.generation;
  }
  warp.ticket = -1;
  return true;
}

}  // namespace simulator
