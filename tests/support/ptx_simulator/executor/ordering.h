// Happens-before within a block, by vector clocks that tell the lanes of a warp apart.
//
// Every memory access is an event of some agent, at a time of that agent's own. Asynchronous units are agents too: a
// thread learns of its copy only through the wait that covers it, and others learn of it from that thread.
#pragma once

#include "program.h"

namespace simulator {

// A warp has 32 agents of each of these kinds, one for each lane.
enum Role {
  kThread,
  kCopy,          // cp.async.
  kFencedThread,  // How much of kThread has been followed by a fence.proxy.async.
  kFencedCopy,    // And of kCopy.
  kBulkRead,      // The reading of shared memory by bulk stores.
  kBulkWrite,     // Their writing of global memory.
  kRoles
};
constexpr int kFenced = (kFencedThread - kThread) * kLanes;  // From an agent to its fenced twin.
// The warp as one. Whatever a lane does after a warp-wide instruction, it does after all of that instruction.
constexpr int kWholeWarp = kRoles * kLanes;
constexpr int kTensorCores = kWholeWarp + 1;  // The wgmma of a warpgroup, kept with its first warp.
constexpr int kAgentsPerWarp = kWholeWarp + 16;
constexpr int kMaxMbarriers = 256;  // After the warps, each has an agent for the bulk loads that signal it.

// For each agent, the time up to which its events are known to be over. Empty means that nothing is known.
struct Clock {
  std::vector<u32> times;
  u32 operator[](u32 agent) const { return times.empty() ? 0 : times[agent]; }
  void Join(const Clock& other);
};

// What the lanes of one warp know.
class Knowledge {
 public:
  void Reset(int warp, int agents, Mask live);

  u32 Agent(Role role, int lane) const { return base_ + role * kLanes + lane; }
  u32 whole_warp() const { return base_ + kWholeWarp; }
  u32 now() const { return now_; }
  u32 Tick() { return now_++; }  // A time that no later event of this warp shares.

  // Whether all of `lanes` know of an event.
  bool Knows(Mask lanes, u32 agent, u32 time) const {
    return common_.times[agent] >= time || KnowsPrivately(lanes, agent, time);
  }
  // A lane has waited for its own asynchronous operations up to `time`.
  void Complete(Role role, int lane, u32 time) { own_[role][lane] = time > own_[role][lane] ? time : own_[role][lane]; }
  void LearnTogether(u32 agent, u32 time);

  void Release(Mask lanes, Clock& into);
  void Acquire(Mask lanes, const Clock& from);
  void Synchronise(Mask lanes);
  void FenceProxy(Mask lanes);

  Mask live;  // The lanes that have not exited.

 private:
  bool KnowsPrivately(Mask lanes, u32 agent, u32 time) const;
  void PublishOwn(Mask lanes, Clock& into);
  Clock& Private(int lane);

  u32 base_, now_;
  u32 own_[kRoles][kLanes];
  Clock common_;           // Known to every live lane.
  Clock private_[kLanes];  // Learnt by a lane while the warp was diverged.
  Mask has_private_;
};

}  // namespace simulator
