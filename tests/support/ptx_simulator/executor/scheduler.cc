// Runs a grid, a few blocks at a time. The seed picks the order of the blocks, and of the warps within each.
#include <algorithm>
#include <list>
#include <numeric>

#include "machine.h"

namespace simulator {
namespace {

constexpr u32 kPollLimit = 20'000;
constexpr u64 kLongestSliceBits = 10;                 // A block runs for 1, 2, 4, ... 512 turns before another may.
constexpr u64 kInstructionLimit = 50'000'000;         // For one warp. Far beyond any test that ends.
constexpr u64 kUndefined = 0x7fff'7fff'7fff'7fffull;  // NaN in every floating-point format.

struct Random {  // SplitMix64, which gives one schedule on every host.
  u64 state;
  u64 Below(u64 bound) {
    u64 z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % bound;
  }
  void Shuffle(std::vector<u32>& values) {
    for (size_t i = values.size(); i > 1; --i) std::swap(values[i - 1], values[Below(i)]);
  }
};

std::vector<u32> Range(size_t count) {
  std::vector<u32> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

u64 Volume(const u64 (&extents)[3]) { return extents[0] * extents[1] * extents[2]; }

u64 Coordinate(u64 index, const u64 (&extents)[3], int axis) {
  for (int i = 0; i < axis; ++i) index /= extents[i];
  return index % extents[axis];
}

void StartWarp(Block& block, int index, u32 block_index, bool uses_wgmma) {
  const Request& request = block.request;
  Warp& warp = block.warps[index];
  const u64 threads = Volume(request.block) - index * kLanes;
  const Mask live = threads >= kLanes ? kAllLanes : (1u << threads) - 1;
  warp.index = index;
  warp.block_warps = block.warps.size();
  warp.paths = {{0, live}};
  warp.knowledge.Reset(index, warp.block_warps * kAgentsPerWarp + kMaxMbarriers, live);
  warp.executed = warp.wgmma_fences = warp.wgmma_complete = 0;
  warp.ticket = -1;
  warp.has_fenced_globally = false;
  warp.wgmma_groups = {};
  warp.register_states.assign(uses_wgmma ? block.program.registers : 0, {});
  warp.registers.resize(block.program.registers);
  for (Register& each : warp.registers) each.Fill(kUndefined);
  Register* special = warp.registers.data();
  for (int lane = 0; lane < kLanes; ++lane) {
    warp.threads[lane] = {};
    warp.threads[lane].local.assign(request.local_bytes, 0xff);
    for (int axis = 0; axis < 3; ++axis) {
      special[kTid + axis][lane] = Coordinate(index * kLanes + lane, request.block, axis);
      special[kNtid + axis][lane] = request.block[axis];
      special[kCtaid + axis][lane] = Coordinate(block_index, request.grid, axis);
      special[kNctaid + axis][lane] = request.grid[axis];
    }
    special[kLaneId][lane] = lane;
    special[kWarpId][lane] = index;
    special[kLanesAbove][lane] = ~(special[kLanesUpTo][lane] = (u64{2} << lane) - 1);
    special[kLanesFrom][lane] = ~(special[kLanesBelow][lane] = (u64{1} << lane) - 1);
    special[kDynamicSharedBytes][lane] = request.dynamic_bytes;
    special[kClockHigh][lane] = 0;
  }
}

void StartBlock(Block& block, u32 index) {
  const Request& request = block.request;
  const std::vector<Opcode>& opcodes = block.program.opcodes;
  const bool uses_wgmma = std::any_of(opcodes.begin(), opcodes.end(), [](const Opcode& op) { return op.is_wgmma; });
  block.outlook = {.block = index};
  block.shared.Reset(request.shared_start, request.shared_end);
  block.warps.resize((Volume(request.block) + kLanes - 1) / kLanes);
  block.warpgroups.assign((block.warps.size() + 3) / 4, {.registers = u32(request.registers)});
  for (NamedBarrier& barrier : block.barriers) barrier = {};
  block.mbarriers.clear();
  block.free_registers = 0;
  for (size_t warp = 0; warp < block.warps.size(); ++warp) StartWarp(block, warp, index, uses_wgmma);
}

// Drops the empty paths, sorts the rest, and joins those that have met.
void Reconverge(std::vector<Warp::Path>& paths) {
  std::erase_if(paths, [](const Warp::Path& path) { return !path.lanes; });
  for (size_t i = 1; i < paths.size(); ++i) {
    for (size_t j = i; j > 0 && paths[j].pc < paths[j - 1].pc; --j) std::swap(paths[j], paths[j - 1]);
  }
  for (size_t i = paths.size(); i-- > 1;) {
    if (paths[i].pc != paths[i - 1].pc) continue;
    paths[i - 1].lanes |= paths[i].lanes;
    paths.erase(paths.begin() + i);
  }
}

void Execute(Step& s) {
  try {
    if (++s.warp.executed > kInstructionLimit) Fail(0, "endless loop: %lu instructions so far", kInstructionLimit);
    if (!s.active) return;
    s.op.handler(s);
    if (s.outcome == Step::kBlocked) return (void)--s.warp.executed;
    if (!s.warp.register_states.empty()) TrackWgmmaRegisters(s);
    ++s.block.request.counters[s.pc].executions;
    if (s.outcome == Step::kPoll && ++s.block.polls > kPollLimit) {
      Fail(0, "endless spin: no resident block changes what this polls, and no other can start before one ends");
    }
  } catch (Fault& fault) {
    const std::string lanes = DescribeLanes(fault.lanes ? fault.lanes : s.active ? s.active : s.on_path);
    fault.message = Format("warp %d, %s, <@%u>: ", s.warp.index, lanes.c_str(), s.pc) + fault.message;
    throw;
  }
}

enum class Turn { kBlocked, kMoved, kPolled };

// Runs a warp up to its next synchronisation. Of its paths that can move, the one furthest behind goes first.
Turn TakeTurn(Block& block, Warp& warp) {
  const std::vector<Instruction>& instructions = block.program.instructions;
  Turn turn = Turn::kBlocked;
  for (Warp::Path& path : warp.paths) path.resting = false;
  for (size_t i = 0; i < warp.paths.size();) {
    const Warp::Path path = warp.paths[i];
    if (path.resting) {
      ++i;
      continue;
    }
    if (path.pc >= instructions.size()) Fail(0, "warp %d ran past the kernel's last instruction", warp.index);
    const Instruction& instruction = instructions[path.pc];
    Mask active = path.lanes;
    if (instruction.guard != kSink) {
      active &= Step::TrueLanes(warp.registers[instruction.guard]) ^ (instruction.guard_negated ? kAllLanes : 0);
    }
    Step s{block, warp, instruction, *instruction.opcode, path.pc, active, path.lanes};
    Execute(s);
    if (s.outcome == Step::kBlocked) {
      warp.paths[i++].waits_for = s.waits_for;
      continue;
    }
    warp.paths[i] = {path.pc + 1, path.lanes & ~s.departed, s.outcome == Step::kPoll};
    if (s.departed || warp.paths.size() > 1) Reconverge(warp.paths), i = 0;
    if (turn != Turn::kPolled) turn = s.outcome == Step::kPoll ? Turn::kPolled : Turn::kMoved;
    if (s.outcome == Step::kYield) break;
  }
  return turn;
}

[[noreturn]] void ReportDeadlock(const Block& block) {
  std::string message = "deadlock";
  for (const Warp& warp : block.warps) {
    if (warp.paths.empty()) message += Format("\n  warp %d has exited", warp.index);
    for (const Warp::Path& path : warp.paths) {
      message += Format("\n  warp %d, %s, <@%u> waits for %s", warp.index, DescribeLanes(path.lanes).c_str(), path.pc,
                        path.waits_for);
    }
  }
  throw Fault{0, message + DescribeBarriers(block) + DescribeMbarriers(block)};
}

// A place on a multiprocessor, and the block that has it.
//
// Half of the blocks keep one random order of priority, in which warps run as far ahead of the others as they can. The
// other half draw a new order after every turn.
class Resident {
 public:
  Resident(const Request& request, const Program& program, GlobalMemory& global, u32& polls)
      : block_{request, program, global, polls} {}

  bool is_free() const { return order_.empty(); }
  u32 index() const { return block_.outlook.block; }

  void Start(u32 index, Random& random) {
    StartBlock(block_, index);
    order_ = Range(block_.warps.size());
    random.Shuffle(order_);
    reshuffle_ = random.Below(2);
  }

  // Gives its warps up to so many turns. A poll ends that early, since it may be another block that is waited for.
  void Run(u64 turns, Random& random) {
    block_.global.Enter(block_.outlook);
    for (Turn turn = Turn::kMoved; turns-- && turn != Turn::kPolled && !is_free();) turn = NextTurn(random);
    if (is_free()) Retire();
  }

 private:
  Turn NextTurn(Random& random) {
    auto next = order_.begin();
    Turn turn = Turn::kBlocked;
    while (next != order_.end() && (turn = TakeTurn(block_, block_.warps[*next])) == Turn::kBlocked) ++next;
    if (next == order_.end()) ReportDeadlock(block_);
    if (block_.warps[*next].paths.empty()) {
      order_.erase(next);
    } else if (turn == Turn::kPolled) {
      std::rotate(next, next + 1, order_.end());
    }
    if (reshuffle_) random.Shuffle(order_);
    return turn;
  }

  void Retire() {
    block_.polls = 0;
    for (const auto& [address, barrier] : block_.mbarriers) {
      if (barrier.loads.empty()) continue;
      Fail(0, "exit while the bulk load at <@%u> is in flight: nothing waited on its mbarrier at shared address %u",
           barrier.loads[0].pc, address);
    }
  }

  Block block_;
  std::vector<u32> order_;  // Of the warps that have not exited.
  bool reshuffle_ = false;
};

void RunGrid(Request& request) {
  const Program program(request.words, request.opcodes);
  GlobalMemory global(request.regions, request.region_count);
  Random random{request.seed};
  std::vector<u32> order = Range(Volume(request.grid));
  if (request.shuffles_blocks) random.Shuffle(order);
  auto unstarted = order.begin();

  u32 polls = 0;
  std::list<Resident> residents;
  while (residents.size() < request.resident_blocks) residents.emplace_back(request, program, global, polls);
  while (!residents.empty()) {
    const auto resident = std::next(residents.begin(), random.Below(residents.size()));
    if (resident->is_free() && unstarted == order.end()) {
      residents.erase(resident);
      continue;
    }
    try {
      if (resident->is_free()) resident->Start(*unstarted++, random);
      resident->Run(u64{1} << random.Below(kLongestSliceBits), random);
    } catch (Fault& fault) {
      const u32 index = resident->index();
      const auto at = [&](int axis) { return Coordinate(index, request.grid, axis); };
      fault.message = Format("block %u (%lu, %lu, %lu), ", index, at(0), at(1), at(2)) + fault.message;
      throw;
    }
  }
  request.unordered_additions = global.unordered_additions;
  request.added_bytes = global.added_bytes, request.added_sectors = global.added_sectors;
  request.copied_bytes = global.copied_bytes;
}

}  // namespace

// Returns null past the last definition.
extern "C" [[gnu::visibility("default")]] const char* simulator_pattern(int index) {
  return size_t(index) < Definitions().size() ? Definitions()[index].pattern : nullptr;
}

// Returns null, or the message of a fault.
extern "C" [[gnu::visibility("default")]] const char* simulator_run(Request* request) {
  thread_local std::string message;
  try {
    RunGrid(*request);
    return nullptr;
  } catch (const Fault& fault) {
    message = fault.message;
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace simulator
