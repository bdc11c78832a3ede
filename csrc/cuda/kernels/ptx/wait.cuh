// Spin-waits with a timeout: a kernel that would hang instead faults on an illegal address, which frees the GPU.
//
// Only waits on an mbarrier or on another block need a timeout. A barrier between warps opens once those waits end.
#pragma once

#include "ptx/base.cuh"

// PTX that repeats `attempt` until it sets the predicate `done`, and runs `pause` between attempts.
//
// The timeout is 64 ticks of %clock_hi, or about two minutes. A correct kernel never gets near it, since it waits only
// for work that running blocks have begun. The clock is not read unless the first attempt fails.
//
// Two details keep the Hopper kernels fast. The timeout stores to address 0, because with `trap` ptxas spills and
// serialises wgmma. And the loop is in PTX, because with a C++ loop ptxas no longer keeps wgmma's descriptors in
// uniform registers.
#define BOUNDED_WAIT(attempt, pause)                                                             \
  "{ .reg .pred done, late; .reg .b32 start, elapsed; .reg .b64 null;\n" attempt                 \
  "@done bra over; mov.u32 start, %%clock_hi;\n"                                                 \
  "again: mov.u32 elapsed, %%clock_hi; sub.s32 elapsed, elapsed, start; mov.u64 null, 0;\n"      \
  "setp.gt.s32 late, elapsed, 64; @late st.volatile.global.b32 [null], elapsed;\n" pause attempt \
  "@!done bra again;\n"                                                                          \
  "over: }"

// Each counter has a cache line to itself, so that polling one delays no access to another.
constexpr int kWordsPerCounter = 32;

// A whole warp waits for a counter that other blocks advance. Each poll invalidates the L1 cache and goes to the L2, so
// the warp sleeps between polls. The length of the sleep has not been tuned.
DEVICE void wait_until_equal(const int* counter, int value) {
  asm volatile(BOUNDED_WAIT("{ .reg .b32 count; ld.acquire.gpu.global.b32 count, [%0]; setp.eq.s32 done, count, %1; }\n"
                            "vote.sync.all.pred done, done, 0xffffffff;\n",
                            "nanosleep.u32 128;\n")
               :
               : "l"(counter), "r"(value)
               : "memory");
}
