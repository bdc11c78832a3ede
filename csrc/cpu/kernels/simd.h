// Vectors, in the compilers' own notation. What differs between instruction sets is here and in elements.h.
#pragma once

#define ALWAYS_INLINE inline __attribute__((always_inline))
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

using Bits = std::uint64_t;  // One for each lane of a vector, or each key of a tile; the first is the lowest.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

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
ALWAYS_INLINE Vec splat(float x) { return splat(x, kEachLane); }

template <int... kLane>
ALWAYS_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
ALWAYS_INLINE Ints lane_numbers() { return lane_numbers(kEachLane); }
ALWAYS_INLINE Ints lane_bits() { return (Ints{} + 1) << lane_numbers(); }

// Reads no more than `bytes`, and gives zeros for the rest.
template <typename V = Vec>
ALWAYS_INLINE V load_up_to(const void* from, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]]
    return load<V>(from);
#ifdef JAX_ATTN_AVX512
  const __m512i part = _mm512_maskz_loadu_epi8((Bits{1} << bytes) - 1, from);
  return load<V>(&part);
#else
#ifdef JAX_ATTN_AVX2
  if constexpr (sizeof(V) == sizeof(Vec)) {  // Then it is made of whole words.
    const Ints is_read = lane_numbers() * 4 < static_cast<std::int32_t>(bytes);
    return V(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(is_read)));
  }
#endif
  V v{};
  std::memcpy(&v, from, bytes);
  return v;
#endif
}

template <typename V>
ALWAYS_INLINE void store_up_to(void* to, V v, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]]
    return store(to, v);
#ifdef JAX_ATTN_AVX512
  __m512i part{};
  store(&part, v);
  _mm512_mask_storeu_epi8(to, (Bits{1} << bytes) - 1, part);
#else
  const V copy = v;
  std::memcpy(to, &copy, bytes);
#endif
}

// `b` if either is NaN.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#ifdef JAX_ATTN_AVX2
  return _mm256_max_ps(a, b);  // Where one is a constant, GCC would compare and blend.
#else
  return a > b ? a : b;
#endif
}

ALWAYS_INLINE Vec abs(Vec x) { return Vec(Words(x) & 0x7FFFFFFF); }

ALWAYS_INLINE Vec select(Bits lanes, Vec set, Vec clear) {
#ifdef JAX_ATTN_AVX512
  return _mm512_mask_blend_ps(static_cast<__mmask16>(lanes), clear, set);
#else
  return (lane_bits() & static_cast<std::int32_t>(lanes)) != 0 ? set : clear;
#endif
}

// The lanes that are from `least` to `greatest`.
ALWAYS_INLINE Bits lanes_within(Ints x, std::int32_t least, std::int32_t greatest) {
  const Words beyond_least = Words(x) - std::uint32_t(least), width = Words{} + (std::uint32_t(greatest) - least);
#if defined(JAX_ATTN_AVX512)
  return _mm512_cmple_epu32_mask(__m512i(beyond_least), __m512i(width));
#elif defined(JAX_ATTN_AVX2)
  return _mm256_movemask_ps(__m256(beyond_least <= width));
#elif defined(JAX_ATTN_NEON)
  return vaddvq_s32(int32x4_t((beyond_least <= width) & lane_bits()));
#else
  const Ints each = (beyond_least <= width) & lane_bits();
  return each[0] | each[1] | each[2] | each[3];
#endif
}

// Which of up to 64 bytes are not zero.
ALWAYS_INLINE Bits nonzero_bytes(const std::uint8_t* bytes, Index count) {
#ifdef JAX_ATTN_AVX512
  const __m512i all = load_up_to<__m512i>(bytes, count);
  return _mm512_test_epi8_mask(all, all);
#else
  constexpr Bits kLow = 0x7F7F7F7F7F7F7F7F, kGatherTopBits = 0x0002040810204081;
  Bits bits = 0;
  for (Index i = 0; i < count; i += 8) {
    const Bits eight = load_up_to<Bits>(bytes + i, count - i);
    bits |= ((((eight & kLow) + kLow) | eight) & ~kLow) * kGatherTopBits >> 56 << i;
  }
  return bits;
#endif
}

// Of each two neighbouring runs of kRun lanes, swaps `a`'s second with `b`'s first.
template <int kRun, int... kLane>
ALWAYS_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif
  const Vec firsts = SHUFFLE((kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  b = SHUFFLE((kLane & kRun ? kLanes + kLane : kLane + kRun)...);
  a = firsts;
#undef SHUFFLE
}

template <int kRun = kLanes / 2>
ALWAYS_INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) exchange<kRun>(rows[i], rows[i | kRun], kEachLane);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

enum class Reduction { kMax, kSum };

// Lane i of the result reduces all lanes of `rows[i]`, at three instructions a row. It overwrites the rows.
template <Reduction kReduction, int kRun = kLanes / 2>
ALWAYS_INLINE Vec reduce_each(Vec (&rows)[kLanes]) {
  UNROLLED for (int i = 0; i < kRun; ++i) {
    Vec a = rows[i], b = rows[i + kRun];
    exchange<kRun>(a, b, kEachLane);
    rows[i] = kReduction == Reduction::kMax ? max(a, b) : a + b;
  }
  if constexpr (kRun > 1) return reduce_each<kReduction, kRun / 2>(rows);
  return rows[0];
}

}  // namespace
}  // namespace jax_attn::cpu
