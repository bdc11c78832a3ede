// Conversions between stored dtypes and float32 vectors. Stores round to nearest even. 8-bit dtypes are only loaded.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_attn::cpu {
namespace {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
enum class Float8 : std::uint8_t {};  // e4m3fn

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

// Calls `body` with a value of the dtype's element type.
template <typename Body>
ALWAYS_INLINE void dispatch_dtype(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  body(float{});
}

// Like `dispatch_dtype`, but also for the 8-bit dtypes of a quantised KV cache.
template <typename Body>
ALWAYS_INLINE void dispatch_cache_dtype(DType dtype, Body body) {
  if (dtype == DType::kInt8) return body(std::int8_t{});
  if (dtype == DType::kFloat8) return body(Float8{});
  dispatch_dtype(dtype, body);
}

// `widen` converts to float32, and `narrow` from it. On x86, one permutation moves each bfloat16 to its lane's top
// half.
ALWAYS_INLINE Vec widen(Halves x, BFloat16) {
#if defined(JAX_ATTN_AVX512)
  const __m512i from = __m512i(lane_indices() << 16);
  return Vec(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, from, _mm512_castsi256_si512(__m256i(x))));
#elif defined(JAX_ATTN_AVX2)
  const __m256i from = __m256i(lane_indices() * 0x02020000 + 0x01008080);
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), from));
#else
  return Vec(__builtin_convertvector(x, Words) << 16);
#endif
}

ALWAYS_INLINE Halves narrow(Vec x, BFloat16) {
#ifdef JAX_ATTN_AVX512_BF16
  return Halves(_mm512_cvtneps_pbh(x));
#else
  const Words bits = Words(x), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, Halves);
#endif
}

// Rounds to bfloat16 in a third of `narrow`'s instructions, but ties round away from zero and a NaN may be lost.
ALWAYS_INLINE Halves narrow_fast(Vec x) { return __builtin_convertvector((Words(x) + 0x8000) >> 16, Halves); }

#if defined(JAX_ATTN_AVX512)
ALWAYS_INLINE Vec widen(Halves x, Float16) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x)); }
ALWAYS_INLINE Halves narrow(Vec x, Float16) {
  return Halves(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(JAX_ATTN_AVX2)
ALWAYS_INLINE Vec widen(Halves x, Float16) { return _mm256_cvtph_ps(__m128i(x)); }
ALWAYS_INLINE Halves narrow(Vec x, Float16) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(JAX_ATTN_NEON)
ALWAYS_INLINE Vec widen(Halves x, Float16) { return Vec(vcvt_f32_f16(load<float16x4_t>(&x))); }
ALWAYS_INLINE Halves narrow(Vec x, Float16) { return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x)))); }
#else
constexpr std::uint32_t kExponentGap = (127 - 15) << 23;  // The difference of the exponent biases.

// In float32, 0.5 plus a float16 subnormal has that subnormal's bits as its mantissa.
ALWAYS_INLINE Vec widen(Halves x, Float16) {
  const Words bits = __builtin_convertvector(x, Words), magnitude = bits & 0x7FFF;
  const Words subnormal = Words(Vec(magnitude | Words(splat(0.5f))) - 0.5f), normal = (magnitude << 13) + kExponentGap;
  return Vec((magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : normal | 0x7F800000) | bits >> 15 << 31);
}

ALWAYS_INLINE Halves narrow(Vec x, Float16) {
  const Vec size = abs(x);
  const Words bits = Words(size), subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - kExponentGap + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words special = Words(x != x) >> 31 << 9 | 0x7C00;
  const Words magnitude = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(magnitude | Words(x) >> 31 << 15, Halves);
}
#endif

ALWAYS_INLINE Vec widen(Bytes x, std::int8_t) {
#if defined(JAX_ATTN_AVX512)
  const Ints wide = Ints(_mm512_maskz_cvtepi8_epi32(0xFFFF, __m128i(x)));
#elif defined(JAX_ATTN_AVX2)
  const Ints wide = Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(&x))));
#else
  const Ints wide = __builtin_convertvector(x, Ints);
#endif
  return __builtin_convertvector(wide, Vec);
}

// Shifting a float8's bits into a float16 gives its value divided by this.
constexpr float kFloat8Factor = 256;

// Takes float8s that are sign-extended to 16 bits. That leaves a copy of the sign in the exponent's top bit, which must
// instead be set only for NaN: adding 0x80 carries into it when all seven bits are ones.
template <typename V>
ALWAYS_INLINE V float8_as_float16(V extended) {
  const V bits = extended << 7;
  return bits ^ ((bits + 0x80) & 0x4000);
}

ALWAYS_INLINE Vec widen(Bytes x, Float8) {
#if defined(JAX_ATTN_AVX512)
  const Halves extended = Halves(_mm256_cvtepi8_epi16(__m128i(x)));
#else
  const Halves extended = __builtin_convertvector(x, Halves);
#endif
  return widen(float8_as_float16(extended), Float16{}) * kFloat8Factor;
}

// Loads one vector from a row that has `remaining` elements left. Lanes beyond the row's end are zero.
template <typename Element>
ALWAYS_INLINE Vec load_as_float(const Element* from, Index remaining) {
  if constexpr (std::is_same_v<Element, float>) {
    return load_partial(from, remaining * 4);
  } else if constexpr (sizeof(Element) == 1) {
    return widen(load_partial<Bytes>(from, remaining), Element{});
  } else {
    return widen(load_partial<Halves>(from, remaining * 2), Element{});
  }
}

template <typename Element>
ALWAYS_INLINE void store_from_float(Element* to, Vec x, Index remaining) {
  if constexpr (std::is_same_v<Element, float>) {
    store_partial(to, x, remaining * 4);
  } else {
    store_partial(to, narrow(x, Element{}), remaining * 2);
  }
}

}  // namespace
}  // namespace jax_attn::cpu
