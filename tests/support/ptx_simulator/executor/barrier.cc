// The sixteen named barriers, and setmaxnreg.
#include "machine.h"

namespace simulator {
namespace {

// A barrier with no thread count waits for the warps that have not exited.
u32 Expected(const Block& block, const NamedBarrier& barrier) {
  if (barrier.expected) return barrier.expected;
  u32 threads = 0;
  for (const Warp& warp : block.warps) threads += warp.knowledge.live ? kLanes : 0;
  return threads;
}

void ReleaseIfFull(Block& block, NamedBarrier& barrier) {
  if (!barrier.arrived || barrier.arrived < Expected(block, barrier)) return;
  for (int index : LanesOf{barrier.waiting}) {
    Knowledge& knowledge = block.warps[index].knowledge;
    knowledge.Acquire(knowledge.live, barrier.clock);
    block.tallies[index] = {barrier.votes, barrier.voters};
  }
  barrier = {.generation = barrier.generation + 1};
}

void Join(Step& s, NamedBarrier& barrier, u32 id, bool counted, u32 count) {
  const u32 block_threads = s.block.warps.size() * kLanes;
  if (counted && (!count || count % kLanes || count > block_threads)) {
    Fail(0, "the thread count of a barrier must be a multiple of 32, from 32 to the block's %u; got %u", block_threads,
         count);
  }
  if (!barrier.arrived) barrier.expected = count, barrier.first_pc = s.pc;
  const u32 mine = count ? count : block_threads, theirs = barrier.expected ? barrier.expected : block_threads;
  if (mine != theirs) {
    Fail(0, "barrier %u has a thread count of %u here, and of %u at <@%u>", id, mine, theirs, barrier.first_pc);
  }
  barrier.arrived += kLanes;  // A warp counts in full, however many of its lanes are left.
  s.warp.knowledge.Release(s.active, barrier.clock);
}

void Barrier(Step& s) {
  if (!s.GatherLive()) return;
  const bool reduces = s.instruction.writes;
  const u32 id = s.Uniform(reduces);
  if (id >= 16) Fail(0, "there are 16 barriers, and this is number %u", id);
  NamedBarrier& barrier = s.block.barriers[id];
  const Mask self = 1u << s.warp.index;
  s.outcome = Step::kYield;
  if (s.warp.ticket < 0) {
    const bool counted = s.instruction.operand_count == (reduces ? 4 : 2);
    Join(s, barrier, id, counted, counted ? s.Uniform(reduces + 1) : 0);
    if (s.op.Has("arrive")) {
      if (barrier.passing & self) Fail(0, "the warp arrives at barrier %u twice before it completes once", id);
      barrier.passing |= self;
      return ReleaseIfFull(s.block, barrier);
    }
    if (reduces) {
      barrier.votes += std::popcount(s.Predicate(s.instruction.operand_count - 1) & s.active);
      barrier.voters += std::popcount(s.active);
    }
    barrier.waiting |= self;
    s.warp.ticket = barrier.generation;
    ReleaseIfFull(s.block, barrier);
  }
  if (s.warp.ticket == barrier.generation) return s.Wait("a named barrier");
  s.warp.ticket = -1;
  if (!reduces) return;
  const auto [votes, voters] = s.block.tallies[s.warp.index];
  const u32 result = s.op.Has("popc") ? votes : s.op.Has("and") ? votes == voters : votes > 0;
  s.Set([&](int) { return result; });
}

// A warpgroup can take only what others of its block have given up, and waits until they have.
void SetRegisterCount(Step& s) {
  u32& held = s.block.warpgroups[s.warp.index / 4].registers;
  const u32 wanted = s.Uniform(0);
  if (!held) Fail(0, "ptxas ignores setmaxnreg unless it knows the register count at entry; set launch bounds");
  if (wanted < 24 || wanted > 256 || wanted % 8) Fail(0, "the register count must be a multiple of 8 from 24 to 256");
  if (s.op.Has("inc") ? wanted < held : wanted > held) {
    Fail(0, "the warpgroup has %u registers a thread, so it cannot %s to %u", held, s.op.Has("inc") ? "rise" : "fall",
         wanted);
  }
  if (wanted > held + s.block.free_registers)
    return s.Wait("registers: setmaxnreg asks for more than have been given up");
  s.block.free_registers += held - wanted;
  held = wanted;
}

const InstructionSet kBarriers{
    {"bar(rier)?(.cta)?.(sync|arrive)(.aligned)?", Barrier},
    {"bar(rier)?(.cta)?.red.(popc(.aligned)?.u32|(and|or)(.aligned)?.pred)", Barrier},
    {"setmaxnreg.(inc|dec).sync.aligned.u32", [](Step& s) { s.GatherWarpgroup(SetRegisterCount); }},
};

}  // namespace

void ReleaseBarriersAfterExit(Block& block) {
  for (NamedBarrier& barrier : block.barriers) ReleaseIfFull(block, barrier);
}

std::string DescribeBarriers(const Block& block) {
  std::string text;
  for (int id = 0; id < 16; ++id) {
    const NamedBarrier& barrier = block.barriers[id];
    if (barrier.arrived)
      text += Format("\n  barrier %d has %u of %u threads", id, barrier.arrived, Expected(block, barrier));
  }
  return text;
}

}  // namespace simulator
