// All the kernels, for one instruction set. CMake compiles this file once for each instruction set.
//
// The instruction set is enabled by a pragma after the shared headers, and not by a compiler flag. With a flag, those
// headers' inline functions would be compiled for it too, and the linker might keep that copy for processors that lack
// it. For the same reason the kernels' own headers have internal linkage, and include no shared header.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/program.h"
#include "cpu/variants.h"

#if defined(JAX_ATTN_AVX512_BF16) || defined(JAX_ATTN_AMX_BF16)
#ifdef JAX_ATTN_AMX_BF16  // It differs only in its GEMM.
#define JAX_ATTN_AMX
#define JAX_ATTN_AVX512_BF16
#define VARIANT amx_bf16
#else
#define VARIANT avx512_bf16
#endif
#define JAX_ATTN_AVX512
#define JAX_ATTN_BF16_DOT
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16"
#elif defined(JAX_ATTN_AVX512)
#define VARIANT avx512
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#elif defined(JAX_ATTN_AVX2)
#define VARIANT avx2
#define FEATURES "avx2,fma,f16c"
#elif defined(JAX_ATTN_NEON_BF16)
#define JAX_ATTN_NEON
#define JAX_ATTN_BF16_DOT
#define VARIANT neon_bf16
#ifdef __clang__
#define FEATURES "bf16"
#else
#define FEATURES "arch=armv8.2-a+bf16"
#endif
#elif defined(JAX_ATTN_NEON)  // Every 64-bit Arm processor has it.
#define VARIANT neon
#else
#define VARIANT portable
#endif

#if defined(JAX_ATTN_NEON)
#include <arm_neon.h>
#elif defined(FEATURES)
#include <immintrin.h>
#endif

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED_AND_QUOTED(...) QUOTED(__VA_ARGS__)
#define PRAGMA(...) _Pragma(EXPANDED_AND_QUOTED(__VA_ARGS__))

#ifdef FEATURES
#ifdef __clang__
PRAGMA(clang attribute push(__attribute__((target(FEATURES))), apply_to = function))
#else
PRAGMA(GCC push_options)
PRAGMA(GCC target(FEATURES))
#endif
#endif

#include "cpu/kernels/backward.h"
#include "cpu/kernels/backward_tangent.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/forward.h"
#include "cpu/kernels/sparse_backward.h"
#include "cpu/kernels/sparse_forward.h"
#include "cpu/kernels/tangent.h"
#include "cpu/kernels/tiny.h"
#include "cpu/kernels/top_keys.h"
#ifndef JAX_ATTN_BF16_DOT
#include "cpu/kernels/top_keys_derivative.h"
#endif

namespace jax_attn::cpu {
namespace {

constexpr bool kTakesAllDtypes = kElementsPerWord == 1;

void forward(const Call& call, const Workers& workers) {
  if (call.is_sparse()) return run_sparse_forward(call, workers);
  (call.is_tiny() ? run_tiny_forward : run_forward)(call, workers);
}

void backward(const Call& call, const Workers& workers) {
  if (call.constant("directions", 0)) return run_backward_tangent(call, workers);
  // The last argument has a bit for each tile that a score_mod's gradient program may read or write.
  const BackwardCall pass(call, workers, 1 << kScoreTile | 1 << kGradientTile);
  if (call.is_sparse()) return run_sparse_backward(pass, workers);
  const bool shares_keys = pass.gradients.d_key.examples.count < call.batch;
  (call.is_tiny() && !shares_keys ? run_tiny_backward : run_backward)(pass, workers);
}

#ifdef JAX_ATTN_BF16_DOT
constexpr Pass run_ranking_derivative = nullptr;
#endif

}  // namespace

constinit const Variant VARIANT = {
    EXPANDED_AND_QUOTED(VARIANT), kTakesAllDtypes, forward, run_decode, run_tangent, backward, run_ranking,
    run_ranking_derivative};

}  // namespace jax_attn::cpu

#ifdef FEATURES
#ifdef __clang__
PRAGMA(clang attribute pop)
#else
PRAGMA(GCC pop_options)
#endif
#endif
