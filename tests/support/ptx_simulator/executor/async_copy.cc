// cp.async.
#include "machine.h"

namespace simulator {
namespace {

void Copy(Step& s) {
  const u32 size = s.Uniform(2);
  if (size != 16 && (s.op.Has("cg") || (size != 4 && size != 8))) Fail(0, "cannot copy %u bytes", size);
  const bool sized = s.instruction.operand_count - s.op.Has("L2::cache_hint") > 3;
  const Mask ignored = sized && s.operand(3).is_predicate ? s.Predicate(3) : 0;
  const u32 time = s.warp.knowledge.Tick();
  u32 addresses[kLanes];
  for (int lane : LanesOf{s.active}) {
    const u32 read = ignored >> lane & 1 ? 0 : sized && !s.operand(3).is_predicate ? s.In(3)[lane] : size;
    const u64 source = s.Address(1, lane);
    if (read > size) Fail(1u << lane, "the source size %u exceeds the copy's %u bytes", read, size);
    if (read && source % size) Fail(1u << lane, "misaligned: %u bytes at global address 0x%lx", size, source);
    Parcel parcel{addresses[lane] = s.SharedAddress(0, lane), size, time, s.pc, {}};
    Access access{s.warp, 1u << lane, s.pc, Mode::kRead, s.warp.knowledge.Agent(kCopy, lane), time};
    if (read) std::memcpy(parcel.bytes, s.block.global.Touch(access, source, read), read);
    s.block.global.copied_bytes += read;
    access.mode = Mode::kWrite;
    s.block.shared.Touch(access, parcel.address, size);
    Thread& thread = s.warp.threads[lane];
    thread.copies.push_back(parcel);
    thread.copy_groups.Issue(time, s.pc);
  }
  s.CountBanks(addresses, s.active, size);
}

void Land(Step& s, int lane, u32 time) {
  std::vector<Parcel>& copies = s.warp.threads[lane].copies;
  auto next = copies.begin();
  for (; next != copies.end() && next->time <= time; ++next) {
    std::memcpy(s.block.shared.At(next->address, next->size), next->bytes, next->size);
  }
  copies.erase(copies.begin(), next);
}

void Commit(Step& s) {
  for (int lane : LanesOf{s.active}) s.warp.threads[lane].copy_groups.Commit();
}

void WaitForGroups(Step& s, u32 pending) {
  for (int lane : LanesOf{s.active}) {
    const u32 time = s.warp.threads[lane].copy_groups.Covered(pending);
    Land(s, lane, time);
    s.warp.knowledge.Complete(kCopy, lane, time);
  }
}

// The arrival tells the mbarrier's waiters of the thread's copies, and of nothing else that it did.
void ArriveAfterCopies(Step& s) {
  Knowledge& knowledge = s.warp.knowledge;
  for (int lane : LanesOf{s.active}) {
    Mbarrier& barrier = FindMbarrier(s, 0, lane);
    const u32 time = knowledge.Tick();
    Land(s, lane, time);
    barrier.arrivals.times.resize(s.block.warps.size() * kAgentsPerWarp + kMaxMbarriers);
    barrier.arrivals.times[knowledge.Agent(kCopy, lane)] = barrier.arrivals.times[knowledge.whole_warp()] = time;
    if (!s.op.Has("noinc")) ++barrier.pending;
    ArriveOn(s, barrier, lane, 1);
  }
  s.outcome = Step::kYield;
}

const InstructionSet kAsyncCopies{
    {"cp.async.c[ag].shared(::cta)?.global(.L2::cache_hint)?(.L2::(64|128|256)B)?", Copy},
    {"cp.async.commit_group", Commit},
    {"cp.async.wait_group", [](Step& s) { WaitForGroups(s, s.Uniform(0)); }},
    {"cp.async.wait_all", [](Step& s) { Commit(s), WaitForGroups(s, 0); }},
    {"cp.async.mbarrier.arrive(.noinc)?(.shared(::cta)?)?.b64", ArriveAfterCopies},
};

}  // namespace
}  // namespace simulator
