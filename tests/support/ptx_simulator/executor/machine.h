// The state of a running block, and the view of it that an instruction's handler gets.
#pragma once

#include <cstring>

#include "memory.h"

namespace simulator {

// `_Request` in launcher.py.
struct Request {
  const i64* words;
  const GlobalMemory::Region* regions;
  struct Counters {
    i64 executions, shared_executions, excess_wavefronts;
  }* counters;
  const char* opcodes;
  u8 *parameters, *tables;
  u64 grid[3], block[3];
  u64 region_count, parameter_bytes, table_bytes, local_bytes;
  u64 shared_start, shared_end, dynamic_bytes, registers;
  u64 seed, resident_blocks, shuffles_blocks, truncates_sums;
  u64 unordered_additions, added_bytes, added_sectors, copied_bytes;
};

// In a message, `<@12>` stands for the PTX line and text of instruction 12.
struct Fault {
  Mask lanes;  // Those at fault; 0 for all that are active.
  std::string message;
};
[[gnu::format(printf, 1, 2)]] std::string Format(const char* format, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void Fail(Mask lanes, const char* format, ...);
std::string DescribeLanes(Mask lanes);
std::string DescribeAgent(u32 agent, int warps);

// Bytes on their way to shared memory. They land as late as is legal.
struct Parcel {
  u32 address, size, time, pc;
  u8 bytes[16];
};

// The commit groups of one kind of asynchronous operation, as the times at which they closed.
struct Groups {
  std::vector<u32> closed;
  u32 last_issue = 0, last_pc = 0;
  void Issue(u32 time, u32 pc) { last_issue = time, last_pc = pc; }
  void Commit() { closed.push_back(last_issue); }
  // The time up to which operations are complete once at most `pending` groups are not.
  u32 Covered(u64 pending) const { return closed.size() > pending ? closed[closed.size() - 1 - pending] : 0; }
};

struct Thread {
  std::vector<Parcel> copies;
  Groups copy_groups, bulk_groups;
  std::vector<u8> local;
  bool carry = false;
};

// What wgmma's rules need to know of a register.
struct RegisterState {
  u32 result_of = 0;   // The time of the wgmma whose result this is, or is a copy of.
  u32 held_by = 0;     // The time of the last wgmma that named it.
  u32 written_at = 0;  // The number of wgmma.fence before the instruction that computed it, plus 1.
  u32 digest = 0;      // Of the value that wgmma took as A.
  u32 writer_pc = 0, wgmma_pc = 0;
};

struct Warp {
  // Lanes that are at one instruction.
  struct Path {
    u32 pc;
    Mask lanes;
    bool resting = false;  // It has just polled memory, so the others go first.
    const char* waits_for = nullptr;
  };
  int index, block_warps;
  std::vector<Path> paths;  // By rising pc. Empty once the warp has exited.
  std::vector<Register> registers;
  Thread threads[kLanes];
  Knowledge knowledge;
  u64 executed;
  i64 ticket;  // The generation of the barrier or warpgroup meeting that it has joined, or -1.
  bool has_fenced_globally;

  std::vector<RegisterState> register_states;
  Groups wgmma_groups;
  u32 wgmma_fences, wgmma_complete;
};

struct Warpgroup {
  i64 generation = 0;  // Of meetings: the instructions that its four warps execute as one.
  int arrived = 0;
  u32 pc = 0;
  u32 registers = 0;
  struct Issue {
    u32 warp_times[4];
  };
  std::vector<Issue> issues;  // The wgmma of time t is entry t - 1.
};

struct NamedBarrier {
  i64 generation = 0;
  u32 arrived = 0, expected = 0;  // In threads. Expecting 0 means the whole block.
  u32 first_pc = 0;
  Mask passing = 0, waiting = 0;  // The warps that came by bar.arrive, and the others.
  u32 votes = 0, voters = 0;
  Clock clock;
};

struct Mbarrier {
  u32 agent, count, pending;
  u32 init_agent, init_time, init_pc;
  bool valid = true;
  u32 phase = 0;         // How many have completed.
  bool observed = true;  // Whether a wait has seen the last of them complete.
  i64 bytes = 0;         // Expected, less those that have landed.
  std::vector<Parcel> loads;
  Clock arrivals, completed;
  struct Waiter {
    u32 agent, time, pc;
  };
  std::vector<Waiter> waiters;  // The waits that have passed during this phase.
};

struct Block {
  const Request& request;
  const Program& program;
  GlobalMemory& global;
  u32& polls;  // By all blocks, since the last change that a polling thread could see.
  GlobalMemory::Outlook outlook;
  SharedMemory shared;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  NamedBarrier barriers[16];
  struct Tally {
    u32 votes, voters;
  } tallies[32];  // For each warp, of the bar.red that released it.
  std::map<u32, Mbarrier> mbarriers;
  u32 free_registers;  // Given up by setmaxnreg, for each thread of one warpgroup.
};

// One instruction, executed by the active lanes of one warp.
struct Step {
  Block& block;
  Warp& warp;
  const Instruction& instruction;
  const Opcode& op;
  u32 pc;
  Mask active;  // On this path, with a true guard.
  Mask on_path;
  enum { kContinue, kYield, kPoll, kBlocked } outcome = kContinue;
  const char* waits_for = nullptr;
  Mask departed = 0;  // Lanes that jumped or exited.

  const Operand& operand(int i) const {
    if (i >= instruction.operand_count) Fail(0, "operand %d is missing", i + 1);
    return instruction.operands[i];
  }
  int index(int i, int element) const {
    if (element >= operand(i).count) Fail(0, "operand %d has too few elements", i + 1);
    return operand(i).registers[element];
  }
  const Register& Read(const Warp& from, int i, int element = 0) const {
    const int r = index(i, element);
    return r < 0 ? block.program.constants[~r] : from.registers[r];
  }
  const Register& In(int i, int element = 0) const { return Read(warp, i, element); }
  Register& Out(int element = 0) const {
    if (index(0, element) < 0) Fail(0, "the destination is not a register");
    return warp.registers[index(0, element)];
  }
  Mask Predicate(int i) const { return TrueLanes(In(i)) ^ (operand(i).negated ? kAllLanes : 0); }
  u64 Address(int i, int lane) const { return In(i)[lane] + operand(i).displacement; }
  // The offset in shared memory of an operand that must point there.
  u32 SharedAddress(int i, int lane) const;
  // A 32-bit operand on which the active lanes must agree.
  u32 Uniform(int i) const;

  // Sets an element of the destination to value(lane) in the active lanes. `value` runs in all 32.
  template <typename F>
  void Set(F value, int element = 0) const {
    Register result;
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = value(lane);
    Assign(result, element);
  }
  void Assign(const Register& value, int element = 0) const;
  static Mask TrueLanes(const Register& predicate);

  Access ByLane(int lane, Mode mode) const {
    return {warp, 1u << lane, pc, mode, warp.knowledge.Agent(kThread, lane), warp.knowledge.now()};
  }
  void CountBanks(const u32 (&addresses)[kLanes], Mask lanes, int size) const;

  // The instruction will be tried again, so the handler must have changed nothing that a second try would repeat.
  void Wait(const char* what) { outcome = kBlocked, waits_for = what; }
  void Jump(Mask lanes, u32 target);
  // Each of these returns false, and waits, until all the lanes that it names are here.
  bool Gather(Mask lanes);
  bool GatherLive() { return Gather(warp.knowledge.live); }
  bool GatherWarp();
  // Runs `work` once for four warps, when all are here. It may Wait. Returns true once it has run.
  bool GatherWarpgroup(Handler work);
};

// Between the files of instructions and the scheduler.
void TrackWgmmaRegisters(Step& s);
void ReleaseBarriersAfterExit(Block& block);
Mbarrier& FindMbarrier(Step& s, int operand, int lane);
void ArriveOn(Step& s, Mbarrier& barrier, int lane, u32 count);
std::string DescribeBarriers(const Block& block);
std::string DescribeMbarriers(const Block& block);
u8* Resolve(Step& s, Space space, u64 address, u32 size, const Access& access);
void ApplyAtomic(const Opcode& op, Type type, bool flush, u8* target, u64 operand, u64 replacement = 0);

inline u32 Swizzle(u32 address, u32 span) { return span ? address ^ ((address >> 7) & (span / 16 - 1)) << 4 : address; }

}  // namespace simulator
