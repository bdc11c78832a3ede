// The instructions of Intel's AMX that amx_gemm.h uses. Each of its eight tile registers holds 16 rows of 16 words.
//
// They are written in assembly because GCC's intrinsics do not say which memory they read, so it may move stores past
// them. tests/backends/cpu/amx has a stand-in for processors without them.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {
namespace amx {

// The layout that `ldtilecfg` reads.
struct alignas(64) Configuration {
  std::uint8_t palette = 1, reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

#ifdef JAX_ATTN_AMX
ALWAYS_INLINE void configure(const Configuration& configuration) {
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}
ALWAYS_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
ALWAYS_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
ALWAYS_INLINE void load(const float* from, Index stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(kTile) : "memory");
}

template <int kTile>
ALWAYS_INLINE void store(float* to, Index stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(kTile) : "memory");
}

// sums += lhs @ rhs, where a word of an operand is two bfloat16 that are consecutive along the contraction axis.
template <int kSums, int kLhs, int kRhs>
ALWAYS_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLhs), "i"(kRhs));
}
#endif

}  // namespace amx
}  // namespace
}  // namespace jax_attn::cpu
