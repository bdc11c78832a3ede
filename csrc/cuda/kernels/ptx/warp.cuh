// Lanes, and what a warp does together.
#pragma once

#include "ptx/base.cuh"

constexpr unsigned kAllLanes = 0xffffffff;

// A kernel that spills is compiled again as FRUGAL. What depends on the thread is then worked out where it is needed,
// and not kept in registers across the walk.
DEVICE unsigned thread_index() {
  unsigned index = threadIdx.x;
#ifdef FRUGAL
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

DEVICE int lane_index() { return thread_index() % 32; }

// A value that all lanes share, through a shuffle, so that the compiler knows it.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

DEVICE bool any_lane(bool condition) { return __ballot_sync(kAllLanes, condition) != 0; }

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// The four lanes of a quad share the rows of a fragment.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// True in one lane of the warp, the same one every time.
DEVICE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A whole warpgroup gives up registers, or takes those that others gave up.
template <int kRegisters>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
