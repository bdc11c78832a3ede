// All the kernels, for one instruction set. CMake compiles this file once for each.
//
// The instruction set is switched on by a pragma after the shared headers, and not by a compiler flag. With a flag,
// their inline functions would be compiled for it too, and the linker might keep that copy for processors without it.
// For the same reason the kernels' own headers have internal linkage, and include no shared header.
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

#if defined(JAX_ATTN_AVX512_BF16)
#define JAX_ATTN_AVX512
#define VARIANT avx512_bf16
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#elif defined(JAX_ATTN_AVX512)
#define VARIANT avx512
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#elif defined(JAX_ATTN_AVX2)
#define VARIANT avx2
#define FEATURES "avx2,fma,f16c"
#else
#define VARIANT portable
#endif

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED_AND_QUOTED(...) QUOTED(__VA_ARGS__)
#define PRAGMA(...) _Pragma(EXPANDED_AND_QUOTED(__VA_ARGS__))

#ifdef FEATURES
#include <immintrin.h>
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
#include "cpu/kernels/tangent.h"

namespace jax_attn::cpu {
namespace {

void backward(const Call& call, const Workers& workers) {
  (call.number("directions", 0) ? run_backward_tangent : run_backward)(call, workers);
}

}  // namespace

constinit const Variant VARIANT = {EXPANDED_AND_QUOTED(VARIANT), run_forward, kPerWord == 1 ? run_decode : nullptr,
                                   run_tangent, backward};

}  // namespace jax_attn::cpu

#ifdef FEATURES
#ifdef __clang__
PRAGMA(clang attribute pop)
#else
PRAGMA(GCC pop_options)
#endif
#endif
