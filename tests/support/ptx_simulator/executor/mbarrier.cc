// mbarrier. A phase completes when its arrivals and its bytes are both in.
#include "machine.h"

namespace simulator {
namespace {

constexpr i64 kLimit = (1 << 20) - 1;  // Of arrivals, and of bytes.
// What an mbarrier's eight bytes hold here, so that a store over them shows. They read as NaN.
constexpr u64 kSignature = 0xffbafffe'ffbafffe;

void Initialise(Step& s) {
  for (int lane : LanesOf{s.active}) {
    const u32 address = s.SharedAddress(0, lane), count = s.In(1)[lane];
    if (count < 1 || count > kLimit) Fail(1u << lane, "an mbarrier's count must be 1 to %ld, got %u", kLimit, count);
    const Access access = s.ByLane(lane, Mode::kWrite);
    std::memcpy(s.block.shared.Touch(access, address, 8), &kSignature, 8);
    const auto [entry, fresh] = s.block.mbarriers.try_emplace(address);
    Mbarrier& barrier = entry->second;
    if (s.block.mbarriers.size() > kMaxMbarriers)
      Fail(1u << lane, "more than %d mbarriers are not modelled", kMaxMbarriers);
    if (!fresh && barrier.valid) {
      Fail(1u << lane, "the mbarrier at shared address %u is still valid from <@%u>", address, barrier.init_pc);
    }
    // The agent's time runs on through a second initialisation, so that old knowledge of it covers no new load.
    const u32 agent = fresh ? s.block.warps.size() * kAgentsPerWarp + s.block.mbarriers.size() - 1 : barrier.agent;
    const u32 phase = fresh ? 0 : (barrier.phase + 2) & ~1u;
    barrier = {agent, count, count, access.agent, access.time, s.pc, true, phase};
  }
}

void CompletePhaseIfDone(Step& s, Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes || !barrier.loads.empty()) return;
  // A wait sees only the parity, so one that could be held up past this moment might never pass.
  for (const Mbarrier::Waiter& waiter : barrier.waiters) {
    if (barrier.arrivals[waiter.agent] >= waiter.time) continue;
    Fail(0,
         "a waiter can be lapped: this mbarrier completes a phase without knowing that %s has passed its wait for "
         "the phase before at <@%u>",
         DescribeAgent(waiter.agent, s.block.warps.size()).c_str(), waiter.pc);
  }
  barrier.waiters.clear();
  barrier.pending = barrier.count;
  barrier.observed = false;
  barrier.completed = barrier.arrivals;
  barrier.completed.times[barrier.agent] = ++barrier.phase;
}

// Bulk loads land when a wait needs them, and only once every arrival is in.
void Land(Step& s, Mbarrier& barrier) {
  if (barrier.pending || barrier.loads.empty()) return;
  for (const Parcel& parcel : barrier.loads) {
    std::memcpy(s.block.shared.At(parcel.address, 16), parcel.bytes, 16);
    barrier.bytes -= 16;
  }
  if (barrier.bytes < 0) {
    Fail(0, "wrong byte count: the loads on this mbarrier, the last at <@%u>, bring %ld bytes more than it expects",
         barrier.loads.back().pc, -barrier.bytes);
  }
  barrier.loads.clear();
  CompletePhaseIfDone(s, barrier);
}

void Expect(Mbarrier& barrier, int lane, u32 bytes) {
  barrier.bytes += bytes;
  if (barrier.bytes > kLimit)
    Fail(1u << lane, "an mbarrier can expect %ld bytes at most, not %ld", kLimit, barrier.bytes);
}

void Arrive(Step& s) {
  const bool expects = s.op.Has("expect_tx"), counted = !expects && s.instruction.operand_count > 2;
  const Mbarrier* released = nullptr;
  for (int lane : LanesOf{s.active}) {
    Mbarrier& barrier = FindMbarrier(s, 1, lane);
    if (&barrier != released) {  // Once for all the lanes that name it.
      Mask together = 0;
      for (int other : LanesOf{s.active})
        together |= Mask{s.SharedAddress(1, other) == s.SharedAddress(1, lane)} << other;
      s.warp.knowledge.Release(together, barrier.arrivals);
      released = &barrier;
    }
    const u32 phase = barrier.phase;
    if (expects) Expect(barrier, lane, s.In(2)[lane]);
    ArriveOn(s, barrier, lane, counted ? s.In(2)[lane] : 1);
    s.Out()[lane] = phase;
  }
  s.outcome = Step::kYield;
}

// try_wait never times out here: it waits, as the loop around it would. test_wait polls.
void WaitForPhase(Step& s) {
  const bool blocks = s.op.parts[1] == "try_wait", by_parity = s.op.Has("parity");
  Mask passed = 0;
  std::pair<Mbarrier*, Mask> groups[kLanes];
  int group_count = 0;
  for (int lane : LanesOf{s.active}) {
    Mbarrier& barrier = FindMbarrier(s, 1, lane);
    const u32 phase = s.In(2)[lane];
    if (by_parity && phase > 1) Fail(1u << lane, "the parity must be 0 or 1, got %u", phase);
    if ((barrier.phase ^ phase) % 2 == 0) Land(s, barrier);
    if ((barrier.phase ^ phase) % 2 == 0) {
      if (blocks) return s.Wait("an mbarrier's phase");
      continue;
    }
    passed |= 1u << lane;
    if (!group_count || groups[group_count - 1].first != &barrier) groups[group_count++] = {&barrier, 0};
    groups[group_count - 1].second |= 1u << lane;
  }
  Knowledge& knowledge = s.warp.knowledge;
  for (int i = 0; i < group_count; ++i) {
    const auto [barrier, lanes] = groups[i];
    knowledge.Acquire(lanes, barrier->completed);
    barrier->observed = true;
    barrier->waiters.push_back({knowledge.whole_warp(), knowledge.now(), s.pc});
  }
  s.Set([&](int lane) { return passed >> lane; });
  s.outcome = passed == s.active ? Step::kYield : Step::kPoll;
}

void Invalidate(Step& s) {
  for (int lane : LanesOf{s.active}) {
    Mbarrier& barrier = FindMbarrier(s, 0, lane);
    if (!barrier.loads.empty()) Fail(1u << lane, "the bulk load at <@%u> is still in flight", barrier.loads[0].pc);
    barrier.valid = false;
  }
}

#define OBJECT "(.shared(::cta)?)?.b64"

const InstructionSet kMbarriers{
    {"mbarrier.init" OBJECT, Initialise},
    {"mbarrier.inval" OBJECT, Invalidate},
    {"mbarrier.arrive(.expect_tx)?(.release)?(.cta|.cluster)?" OBJECT, Arrive},
    {"mbarrier.expect_tx(.relaxed)?(.cta|.cluster)?" OBJECT,
     [](Step& s) {
       for (int lane : LanesOf{s.active}) Expect(FindMbarrier(s, 0, lane), lane, s.In(1)[lane]);
     }},
    {"mbarrier.(try|test)_wait(.parity)?(.acquire)?(.cta|.cluster)?" OBJECT, WaitForPhase},
};

}  // namespace

Mbarrier& FindMbarrier(Step& s, int operand, int lane) {
  const u32 address = s.SharedAddress(operand, lane);
  const u8* bytes = s.block.shared.At(address, 8, 1u << lane);
  const auto found = s.block.mbarriers.find(address);
  if (found == s.block.mbarriers.end() || !found->second.valid) {
    Fail(1u << lane, "the mbarrier at shared address %u is not initialised; does a barrier follow mbarrier.init?",
         address);
  }
  Mbarrier& barrier = found->second;
  if (!s.warp.knowledge.Knows(1u << lane, barrier.init_agent, barrier.init_time)) {
    Fail(1u << lane, "the mbarrier at shared address %u may be not initialised yet: no barrier orders this after <@%u>",
         address, barrier.init_pc);
  }
  if (std::memcmp(bytes, &kSignature, 8))
    Fail(1u << lane, "the mbarrier at shared address %u was overwritten", address);
  return barrier;
}

void ArriveOn(Step& s, Mbarrier& barrier, int lane, u32 count) {
  if (!barrier.observed || count > barrier.pending) {
    Fail(1u << lane, "too many arrivals: the mbarrier from <@%u> has had its %u, and no wait has seen that phase end",
         barrier.init_pc, barrier.count);
  }
  if (!count) Fail(1u << lane, "an arrival's count must be at least 1");
  barrier.pending -= count;
  s.block.polls = 0;
  CompletePhaseIfDone(s, barrier);
}

std::string DescribeMbarriers(const Block& block) {
  std::string text;
  for (const auto& [address, barrier] : block.mbarriers) {
    text +=
        Format("\n  the mbarrier at shared address %u is in phase %u, and lacks %u of %u arrivals and %ld bytes",
               address, barrier.phase, barrier.pending, barrier.count, barrier.bytes - 16 * i64(barrier.loads.size()));
  }
  return text;
}

}  // namespace simulator
