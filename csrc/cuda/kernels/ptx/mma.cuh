// The tensor cores' instructions. jax_attn/_backends/cuda/wgmma.py writes `wgmma` itself, once for each width.
#pragma once

#include "ptx/base.cuh"

DEVICE void mma(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(shape, type)                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "          \
      "{%0,%1,%2,%3};"                                        \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<Element, BFloat16>) MMA("m16n8k16", "bf16");
  if constexpr (kSame<Element, Float16>) MMA("m16n8k16", "f16");
  if constexpr (kSame<Element, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

// A wgmma descriptor from its halves. Only the low one varies, and the compiler would not see that.
template <unsigned kHigh>
DEVICE uint64 wgmma_descriptor(unsigned low) {
  uint64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kHigh));
  return descriptor;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving a use of this register across the fence or wait beside it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }
