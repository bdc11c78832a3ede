// Tensor-core instructions. jax_attn/_backends/cuda/wgmma.py generates `wgmma` itself, one overload for each width.
#pragma once

#include "ptx/base.cuh"

DEVICE void mma_sync(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(shape, type)                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "          \
      "{%0,%1,%2,%3};"                                        \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsSame<Element, BFloat16>) MMA("m16n8k16", "bf16");
  if constexpr (kIsSame<Element, Float16>) MMA("m16n8k16", "f16");
  if constexpr (kIsSame<Element, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

// Builds a wgmma matrix descriptor from its two 32-bit halves. Only the low half varies, which the compiler does not
// notice if the descriptor is computed in 64-bit arithmetic.
template <unsigned kHigh>
DEVICE uint64 wgmma_descriptor(unsigned low) {
  uint64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kHigh));
  return descriptor;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of this register across a neighbouring wgmma fence or wait, like CUTLASS's
// warpgroup_fence_operand.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }
