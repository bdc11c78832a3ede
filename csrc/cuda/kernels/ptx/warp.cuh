// Thread indices, warp-level collectives, and register reallocation between warpgroups.
#pragma once

#include "ptx/base.cuh"

constexpr unsigned kFullWarpMask = 0xffffffff;

// threadIdx.x. A kernel that spills is compiled again with RECOMPUTE_THREAD_INDEX, which hides from the compiler that
// all calls give the same value. Values derived from it are then recomputed at each use, and not kept in registers
// across the main loop.
DEVICE unsigned thread_index() {
  unsigned index = threadIdx.x;
#ifdef RECOMPUTE_THREAD_INDEX
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

DEVICE int lane_index() { return thread_index() % 32; }

// Broadcasts lane 0's value, which tells the compiler that the result is warp-uniform.
DEVICE int warp_uniform(int value) { return __shfl_sync(kFullWarpMask, value, 0); }

DEVICE bool warp_any(bool condition) { return __ballot_sync(kFullWarpMask, condition) != 0; }

DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }

// Reductions over a quad: the four consecutive lanes that hold the same rows of a fragment.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kFullWarpMask, x, 1));
  return fmaxf(x, __shfl_xor_sync(kFullWarpMask, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kFullWarpMask, x, 1);
  return x + __shfl_xor_sync(kFullWarpMask, x, 2);
}

// True in one lane of the warp, the same one every time.
DEVICE bool elect_one() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Lowers or raises the number of registers per thread to kRegisters. A whole warpgroup must call it.
template <int kRegisters>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
