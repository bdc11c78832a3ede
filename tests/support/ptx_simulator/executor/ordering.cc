#include "ordering.h"

#include <algorithm>

namespace simulator {

void Clock::Join(const Clock& other) {
  if (times.empty()) {
    times = other.times;
    return;
  }
  u32* mine = times.data();
  const u32* theirs = other.times.data();
  for (size_t i = 0, size = other.times.size(); i < size; ++i) mine[i] = std::max(mine[i], theirs[i]);
}

void Knowledge::Reset(int warp, int agents, Mask live_lanes) {
  live = live_lanes;
  base_ = warp * kAgentsPerWarp;
  now_ = 1;
  has_private_ = 0;
  std::fill_n(&own_[0][0], kRoles * kLanes, 0);
  common_.times.assign(agents, 0);
}

bool Knowledge::KnowsPrivately(Mask lanes, u32 agent, u32 time) const {
  if (agent == whole_warp()) return true;
  if (const u32 own = agent - base_; own < kRoles * kLanes) {
    const int role = own / kLanes, lane = own % kLanes;
    if (role == kThread || own_[role][lane] >= time) lanes &= ~(1u << lane);
  }
  if (lanes & ~has_private_) return false;
  for (int lane : LanesOf{lanes}) {
    if (private_[lane][agent] < time) return false;
  }
  return true;
}

void Knowledge::LearnTogether(u32 agent, u32 time) { common_.times[agent] = std::max(common_.times[agent], time); }

Clock& Knowledge::Private(int lane) {
  if (!(has_private_ >> lane & 1)) private_[lane] = common_;
  has_private_ |= 1u << lane;
  return private_[lane];
}

void Knowledge::PublishOwn(Mask lanes, Clock& into) {
  for (int lane : LanesOf{lanes & has_private_}) into.Join(private_[lane]);
  for (int lane : LanesOf{lanes}) {
    own_[kThread][lane] = now_;
    for (int role = 0; role < kRoles; ++role) {
      u32& time = into.times[Agent(Role(role), lane)];
      time = std::max(time, own_[role][lane]);
    }
  }
  into.times[whole_warp()] = Tick();
}

void Knowledge::Release(Mask lanes, Clock& into) {
  into.Join(common_);
  PublishOwn(lanes, into);
}

void Knowledge::Acquire(Mask lanes, const Clock& from) {
  if (lanes == live) return common_.Join(from);
  for (int lane : LanesOf{lanes}) Private(lane).Join(from);
}

void Knowledge::Synchronise(Mask lanes) {
  if (lanes == live) {
    PublishOwn(lanes, common_);
    has_private_ = 0;
    return;
  }
  Clock met;
  Release(lanes, met);
  Acquire(lanes, met);
}

// The fence covers all that its thread knows of, so it may stand on either side of a barrier.
void Knowledge::FenceProxy(Mask lanes) {
  const auto fence = [](Clock& clock) {
    for (size_t base = 0; base + kMaxMbarriers < clock.times.size(); base += kAgentsPerWarp) {
      u32* times = &clock.times[base];
      for (int i = 0; i < kFenced; ++i) times[kFenced + i] = std::max(times[kFenced + i], times[i]);
    }
  };
  if (lanes == live) fence(common_);
  for (int lane : LanesOf{lanes == live ? lanes & has_private_ : lanes}) {
    Private(lane).Join(common_);
    fence(private_[lane]);
  }
  for (int lane : LanesOf{lanes}) {
    own_[kFencedThread][lane] = now_;
    own_[kFencedCopy][lane] = own_[kCopy][lane];
  }
  Tick();
}

}  // namespace simulator
