// Branches, exit, and the instructions that exchange registers within a warp.
#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

void Branch(Step& s) {
  if (s.active != s.on_path && s.op.Has("uni")) Fail(s.active, "bra.uni is taken by only some of the active lanes");
  s.Jump(s.active, s.In(0)[0]);
}

void BranchByIndex(Step& s) {
  for (int lane : LanesOf{s.active}) {
    const u32 index = s.In(0)[lane];
    if (index >= u32(s.operand(1).count)) Fail(1u << lane, "index %u is beyond the list of targets", index);
    s.Jump(1u << lane, s.In(1, index)[0]);
  }
}

void Exit(Step& s) {
  Warp& warp = s.warp;
  for (int lane : LanesOf{s.active}) {
    const Thread& thread = warp.threads[lane];
    if (!thread.copies.empty()) Fail(1u << lane, "exit while the cp.async at <@%u> is in flight", thread.copies[0].pc);
    if (!warp.knowledge.Knows(1u << lane, warp.knowledge.Agent(kBulkRead, lane), thread.bulk_groups.last_issue)) {
      Fail(1u << lane, "exit while the bulk store at <@%u> is in flight, and may be reading shared memory",
           thread.bulk_groups.last_pc);
    }
  }
  if (warp.wgmma_groups.last_issue > warp.wgmma_complete) {
    Fail(0, "exit while the wgmma at <@%u> is in flight", warp.wgmma_groups.last_pc);
  }
  s.departed = s.active;
  warp.knowledge.live &= ~s.active;
  if (!warp.knowledge.live) ReleaseBarriersAfterExit(s.block);
}

// The last operand names the lanes that take part. It may differ between disjoint groups of lanes.
const Register& Members(const Step& s) { return s.In(s.instruction.operand_count - 1); }

bool GatherMembers(Step& s) {
  const Register& members = Members(s);
  Mask named = 0;
  for (int lane : LanesOf{s.active}) {
    if (!(members[lane] >> lane & 1)) Fail(1u << lane, "the lane is not in its member mask 0x%08x", u32(members[lane]));
    named |= members[lane];
  }
  return s.Gather(named);
}

void SynchroniseWarp(Step& s) {
  if (!GatherMembers(s)) return;
  for (Mask left = s.active; left;) {
    const Mask group = Members(s)[*LanesOf{left}] & s.active;
    s.warp.knowledge.Synchronise(group);
    left &= ~group;
  }
}

void Shuffle(Step& s) {
  if (!GatherMembers(s)) return;
  const char mode = s.op.parts[2][0];
  const Register &a = s.In(1), &b = s.In(2), &c = s.In(3), &members = Members(s);
  Register values, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int offset = b[lane] & 31, segment = c[lane] >> 8 & 31;
    const int first = lane & segment, bound = first | (c[lane] & 31 & ~segment);
    int source = mode == 'u'   ? lane - offset
                 : mode == 'd' ? lane + offset
                 : mode == 'b' ? lane ^ offset
                               : first | (offset & ~segment);
    in_range[lane] = mode == 'u' ? source >= bound : source <= bound;
    if (!in_range[lane]) source = lane;
    values[lane] = (members[lane] & s.active) >> source & 1 ? a[source] : 0x7fff7fff;  // Undefined, so NaN.
  }
  s.Assign(values);
  if (s.operand(0).count == 2) s.Assign(in_range, 1);
}

void Vote(Step& s) {
  if (!GatherMembers(s)) return;
  const Mask votes = s.Predicate(1);
  const Register& members = Members(s);
  const bool ballot = s.op.Has("ballot"), any = s.op.Has("any"), uniform = s.op.Has("uni");
  s.Set([&](int lane) -> u64 {
    const Mask voters = members[lane] & s.active, ayes = votes & voters;
    return ballot ? ayes : any ? ayes != 0 : ayes == voters || (uniform && !ayes);
  });
}

template <auto F>
void Reduce(Step& s) {
  if (!GatherMembers(s)) return;
  const Register &a = s.In(1), &members = Members(s);
  s.Set([&](int lane) {
    i64 result = s.op.type.Extend(a[lane]);
    for (int other : LanesOf{Mask(members[lane]) & s.active & ~(1u << lane)})
      result = F(result, s.op.type.Extend(a[other]));
    return result;
  });
}

#define REDUCE(expression) Reduce<[](i64 a, i64 b) -> i64 { return (expression); }>

void Elect(Step& s) {
  if (!GatherMembers(s)) return;
  const Register members = Members(s);
  const auto leader = [&](int lane) { return std::countr_zero(Mask(members[lane]) & s.active); };
  s.Set(leader);
  s.Set([&](int lane) { return lane == leader(lane); }, 1);
}

const InstructionSet kControl{
    {"bra(.uni)?", Branch},
    {"brx.idx(.uni)?", BranchByIndex},
    {"ret(.uni)?|exit", Exit},
    {"trap", [](Step&) { Fail(0, "trap"); }},
    {"nanosleep.u32", [](Step& s) { s.outcome = Step::kYield; }},
    {"griddepcontrol.(wait|launch_dependents)", [](Step&) {}},  // Launches never overlap here.
    {"activemask.b32", [](Step& s) { s.Set([&](int) { return s.active; }); }},
    {"bar.warp.sync", SynchroniseWarp},
    {"shfl.sync.(up|down|bfly|idx).b32", Shuffle},
    {"vote.sync.((all|any|uni).pred|ballot.b32)", Vote},
    {"redux.sync.add.[us]32", REDUCE(a + b)},
    {"redux.sync.min.[us]32", REDUCE(std::min(a, b))},
    {"redux.sync.max.[us]32", REDUCE(std::max(a, b))},
    {"redux.sync.and.b32", REDUCE(a & b)},
    {"redux.sync.or.b32", REDUCE(a | b)},
    {"redux.sync.xor.b32", REDUCE(a ^ b)},
    {"elect.sync", Elect},
};

}  // namespace
}  // namespace simulator
