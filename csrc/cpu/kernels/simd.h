// SIMD vectors, using GCC's and Clang's vector extensions. Most code for specific instruction sets is here, in
// elements.h and in words.h.
#pragma once

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace jax_attn::cpu {
namespace {

#if defined(JAX_ATTN_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(JAX_ATTN_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(JAX_ATTN_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

using BitMask = std::uint64_t;  // One bit for each lane of a vector or each key of a tile, from the lowest bit up.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kLaneSequence = std::make_integer_sequence<int, kLanes>();

template <typename V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename V>
ALWAYS_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <int... kLane>
ALWAYS_INLINE Vec splat(float x, std::integer_sequence<int, kLane...>) {
  return Vec{(void(kLane), x)...};
}
ALWAYS_INLINE Vec splat(float x) { return splat(x, kLaneSequence); }

template <int... kLane>
ALWAYS_INLINE Ints lane_indices(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
ALWAYS_INLINE Ints lane_indices() { return lane_indices(kLaneSequence); }
ALWAYS_INLINE Ints lane_bits() { return (Ints{} + 1) << lane_indices(); }

// Loads a vector, but reads at most `bytes` from memory. The rest is zero.
template <typename V = Vec>
ALWAYS_INLINE V load_partial(const void* from, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]]
    return load<V>(from);
#ifdef JAX_ATTN_AVX512
  const __m512i part = _mm512_maskz_loadu_epi8((BitMask{1} << bytes) - 1, from);
  return load<V>(&part);
#else
#ifdef JAX_ATTN_AVX2
  if constexpr (sizeof(V) == sizeof(Vec)) {  // A full-width vector holds 32-bit elements, so a word mask suffices.
    const Ints is_read = lane_indices() * 4 < static_cast<std::int32_t>(bytes);
    return V(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(is_read)));
  }
#endif
  V v{};
  std::memcpy(&v, from, bytes);
  return v;
#endif
}

template <typename V>
ALWAYS_INLINE void store_partial(void* to, V v, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]]
    return store(to, v);
#ifdef JAX_ATTN_AVX512
  __m512i part{};
  store(&part, v);
  _mm512_mask_storeu_epi8(to, (BitMask{1} << bytes) - 1, part);
#else
  const V copy = v;
  std::memcpy(to, &copy, bytes);
#endif
}

// a * b + c, rounded once if the instruction set can. The compiler fuses a plain expression in some places and not in
// others, so code that must give the same bits as other code calls this.
ALWAYS_INLINE Vec fused_multiply_add(Vec a, Vec b, Vec c) {
#if defined(JAX_ATTN_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(JAX_ATTN_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(JAX_ATTN_NEON)
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Returns `b` if either argument is NaN.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#ifdef JAX_ATTN_AVX2
  return _mm256_max_ps(a, b);  // With a constant argument, GCC would otherwise compare and blend.
#else
  return a > b ? a : b;
#endif
}

ALWAYS_INLINE Vec abs(Vec x) { return Vec(Words(x) & 0x7FFFFFFF); }

ALWAYS_INLINE Vec select(BitMask lanes, Vec set, Vec clear) {
#ifdef JAX_ATTN_AVX512
  return _mm512_mask_blend_ps(static_cast<__mmask16>(lanes), clear, set);
#else
  return (lane_bits() & static_cast<std::int32_t>(lanes)) != 0 ? set : clear;
#endif
}

// Returns a bit for each lane with min_value <= x <= max_value.
ALWAYS_INLINE BitMask lanes_in_range(Ints x, std::int32_t min_value, std::int32_t max_value) {
  const Words above_min = Words(x) - std::uint32_t(min_value), width = Words{} + (std::uint32_t(max_value) - min_value);
#if defined(JAX_ATTN_AVX512)
  return _mm512_cmple_epu32_mask(__m512i(above_min), __m512i(width));
#elif defined(JAX_ATTN_AVX2)
  return _mm256_movemask_ps(__m256(above_min <= width));
#elif defined(JAX_ATTN_NEON)
  return vaddvq_s32(int32x4_t((above_min <= width) & lane_bits()));
#else
  const Ints each = (above_min <= width) & lane_bits();
  return each[0] | each[1] | each[2] | each[3];
#endif
}

// Returns a bit for each nonzero byte. `count` is at most 64.
ALWAYS_INLINE BitMask nonzero_bytes(const std::uint8_t* bytes, Index count) {
#ifdef JAX_ATTN_AVX512
  const __m512i all = load_partial<__m512i>(bytes, count);
  return _mm512_test_epi8_mask(all, all);
#else
  constexpr BitMask kLow = 0x7F7F7F7F7F7F7F7F, kGatherTopBits = 0x0002040810204081;
  BitMask bits = 0;
  for (Index i = 0; i < count; i += 8) {
    const BitMask eight = load_partial<BitMask>(bytes + i, count - i);
    bits |= ((((eight & kLow) + kLow) | eight) & ~kLow) * kGatherTopBits >> 56 << i;
  }
  return bits;
#endif
}

// Lane i of the result is lane `source(i)` of `a` followed by `b`. Shuffles that stay within each *quad* of four lanes
// are the cheapest: on Zen 5 they take half the time, and leave the multipliers free.
template <typename Source, int... kLane>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b, Source, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source{}(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source{}(kLane)...});
#endif
}

// Returns two vectors, each with two lanes from every quad of `a` and then the same two of `b`: first the even lanes,
// then the odd ones.
ALWAYS_INLINE std::array<Vec, 2> unzip_quads(Vec a, Vec b) {
  return {shuffle(
              a, b, [](int i) { return (i & 2 ? kLanes : 0) + (i & ~3) + i % 2 * 2; }, kLaneSequence),
          shuffle(a, b, [](int i) { return (i & 2 ? kLanes : 0) + (i & ~3) + i % 2 * 2 + 1; }, kLaneSequence)};
}

// In each pair of adjacent groups of kGroup lanes, swaps `a`'s second group with `b`'s first.
template <int kGroup>
ALWAYS_INLINE void swap_lane_groups(Vec& a, Vec& b) {
  const Vec new_a = shuffle(a, b, [](int i) { return i & kGroup ? kLanes + i - kGroup : i; }, kLaneSequence);
  b = shuffle(a, b, [](int i) { return i & kGroup ? kLanes + i : i + kGroup; }, kLaneSequence);
  a = new_a;
}

template <int kGroup = kLanes / 2>
ALWAYS_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (kGroup >= 4) {
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      if (!(i & kGroup)) swap_lane_groups<kGroup>(rows[i], rows[i | kGroup]);
    }
    transpose<kGroup / 2>(rows);
  } else {
    UNROLLED for (int i = 0; i < kLanes; i += 4) {
      const auto first = unzip_quads(rows[i], rows[i + 1]), second = unzip_quads(rows[i + 2], rows[i + 3]);
      const auto even = unzip_quads(first[0], second[0]), odd = unzip_quads(first[1], second[1]);
      rows[i] = even[0], rows[i + 1] = odd[0], rows[i + 2] = even[1], rows[i + 3] = odd[1];
    }
  }
}

enum class Reduction { kMax, kSum };

template <Reduction kReduction>
ALWAYS_INLINE Vec combine(Vec a, Vec b) {
  return kReduction == Reduction::kMax ? max(a, b) : a + b;
}

// Lane i of the result is the maximum or the sum of `rows[i]`. It takes three instructions a row, and overwrites
// `rows`.
template <Reduction kReduction>
ALWAYS_INLINE Vec reduce_rows(Vec (&rows)[kLanes]) {
  // First within the quads, until each quad of `rows[i]` has one lane for each of rows 4 i to 4 i + 3.
  UNROLLED for (int count = kLanes / 2; count >= kLanes / 4; count /= 2) {
    UNROLLED for (int i = 0; i < count; ++i) {
      const auto [even, odd] = unzip_quads(rows[2 * i], rows[2 * i + 1]);
      rows[i] = combine<kReduction>(even, odd);
    }
  }
  if constexpr (kLanes == 16) {
    UNROLLED for (int i = 0; i < 2; ++i) {
      swap_lane_groups<kLanes / 2>(rows[i], rows[i + 2]);
      rows[i] = combine<kReduction>(rows[i], rows[i + 2]);
    }
  }
  if constexpr (kLanes >= 8) {
    swap_lane_groups<std::min(4, kLanes / 2)>(rows[0], rows[1]);
    return combine<kReduction>(rows[0], rows[1]);
  }
  return rows[0];
}

}  // namespace
}  // namespace jax_attn::cpu
