// Waits, each with a time limit: a kernel that would hang ends with an illegal address instead, and frees the GPU.
//
// Only waits on an mbarrier or on another block need the limit. A barrier between warps opens once those waits end.
#pragma once

#include "ptx/base.cuh"

// PTX that repeats `attempt` until it sets the predicate `done`.
//
// The limit is 64 ticks of the clock's upper half, or about two minutes. A healthy wait is only ever for work that
// running blocks have begun. The clock is not read unless the first attempt fails.
//
// Two choices keep the Hopper kernels fast. With `trap` in place of the store to address 0, ptxas spills and serialises
// wgmma. And with the loop in C++, it no longer keeps their descriptors in uniform registers.
#define BOUNDED_WAIT(attempt, pause)                                                             \
  "{ .reg .pred done, late; .reg .b32 start, elapsed; .reg .b64 null;\n" attempt                 \
  "@done bra over; mov.u32 start, %%clock_hi;\n"                                                 \
  "again: mov.u32 elapsed, %%clock_hi; sub.s32 elapsed, elapsed, start; mov.u64 null, 0;\n"      \
  "setp.gt.s32 late, elapsed, 64; @late st.volatile.global.b32 [null], elapsed;\n" pause attempt \
  "@!done bra again;\n"                                                                          \
  "over: }"

// Each counter has a cache line to itself, so that polling one delays no access to another.
constexpr int kWordsPerCounter = 32;

// A whole warp waits for a counter that other blocks advance. Each poll empties the L1 cache and goes to the L2, so the
// warp sleeps between them. The length of that sleep is not measured.
DEVICE void wait_until_equal(const int* counter, int value) {
  asm volatile(BOUNDED_WAIT("{ .reg .b32 count; ld.acquire.gpu.global.b32 count, [%0]; setp.eq.s32 done, count, %1; }\n"
                            "vote.sync.all.pred done, done, 0xffffffff;\n",
                            "nanosleep.u32 128;\n")
               :
               : "l"(counter), "r"(value)
               : "memory");
}
