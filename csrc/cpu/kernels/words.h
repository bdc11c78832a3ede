// GEMMs work on 32-bit words. A word is one float32 or, with bfloat16 dot-product instructions, a pair of bfloat16.
// This file has the arithmetic on words, and loads them from the dtypes that queries, keys and values are stored in.
#pragma once

#include "cpu/kernels/elements.h"

namespace jax_attn::cpu {
namespace {

// `concatenate` and `interleave` round two float32 vectors into one vector of pairs, end to end or lane by lane.
// `zip_halves` alternates the bfloat16 elements of two vectors, which fills two. `zip_quads` is a cheaper form that
// leaves those words out of order, and `restore_order` puts right two vectors that were computed from them lane by
// lane.
#if defined(JAX_ATTN_AVX512_BF16)
constexpr Index kElementsPerWord = 2;
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
ALWAYS_INLINE Vec concatenate(Vec first, Vec second) { return Vec(_mm512_cvtne2ps_pbh(second, first)); }
ALWAYS_INLINE Vec interleave(Vec first, Vec second) {
  const Ints order = lane_indices() | (lane_indices() + kLanes) << 16;
  return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(concatenate(first, second))));
}
ALWAYS_INLINE std::array<Vec, 2> zip_halves(Vec first, Vec second) {
  const Ints low = lane_indices() | (lane_indices() + 2 * kLanes) << 16, high = low + (kLanes | kLanes << 16);
  return {Vec(_mm512_permutex2var_epi16(__m512i(first), __m512i(low), __m512i(second))),
          Vec(_mm512_permutex2var_epi16(__m512i(first), __m512i(high), __m512i(second)))};
}
ALWAYS_INLINE std::array<Vec, 2> zip_quads(Vec first, Vec second) {
  return {Vec(_mm512_unpacklo_epi16(__m512i(first), __m512i(second))),
          Vec(_mm512_unpackhi_epi16(__m512i(first), __m512i(second)))};
}
ALWAYS_INLINE std::array<Vec, 2> restore_order(Vec a, Vec b) {
  return {shuffle(
              a, b, [](int i) { return (i & 4 ? kLanes : 0) + i / 8 * 4 + i % 4; }, kLaneSequence),
          shuffle(a, b, [](int i) { return (i & 4 ? kLanes : 0) + i / 8 * 4 + i % 4 + 8; }, kLaneSequence)};
}
#elif defined(JAX_ATTN_NEON_BF16)
constexpr Index kElementsPerWord = 2;
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return Vec(vbfdotq_f32(float32x4_t(sum), load<bfloat16x8_t>(&a), load<bfloat16x8_t>(&b)));
}
ALWAYS_INLINE Vec concatenate(Vec first, Vec second) {
  const bfloat16x8_t both = vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(float32x4_t(first)), float32x4_t(second));
  return load(&both);
}
ALWAYS_INLINE Vec interleave(Vec first, Vec second) {
  const bfloat16x8_t a = vcvtq_low_bf16_f32(float32x4_t(first)), b = vcvtq_low_bf16_f32(float32x4_t(second));
  return Vec(vzip1q_u16(load<uint16x8_t>(&a), load<uint16x8_t>(&b)));
}
ALWAYS_INLINE std::array<Vec, 2> zip_halves(Vec first, Vec second) {
  const uint16x8_t a = load<uint16x8_t>(&first), b = load<uint16x8_t>(&second);
  return {Vec(vzip1q_u16(a, b)), Vec(vzip2q_u16(a, b))};
}
ALWAYS_INLINE std::array<Vec, 2> zip_quads(Vec first, Vec second) { return zip_halves(first, second); }
ALWAYS_INLINE std::array<Vec, 2> restore_order(Vec a, Vec b) { return {a, b}; }
#else
constexpr Index kElementsPerWord = 1;
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fused_multiply_add(a, b, sum); }
#endif

// Adds the elements of each word to its lane of `sums`.
ALWAYS_INLINE Vec add_elements(Vec words, Vec sums) {
#ifdef JAX_ATTN_BF16_DOT
  return multiply_add(words, concatenate(splat(1), splat(1)), sums);
#else
  return sums + words;
#endif
}

constexpr Index words_for(Index elements) { return ceil_div(elements, kElementsPerWord); }

// Like `dispatch_cache_dtype`, but only for the dtypes whose every number a word can hold.
template <typename Body>
ALWAYS_INLINE void dispatch_operand_dtype(DType dtype, Body body) {
#ifdef JAX_ATTN_BF16_DOT
  if (dtype == DType::kInt8) return body(std::int8_t{});
  if (dtype == DType::kFloat8) return body(Float8{});
  body(BFloat16{});
#else
  dispatch_cache_dtype(dtype, body);
#endif
}

// Loads the vector of words that starts at word `word` of a row of `width` elements. Words beyond its end are zero.
template <typename Element>
ALWAYS_INLINE Vec load_words(const Element* row, Index word, Index width) {
  const Element* from = row + word * kElementsPerWord;
  const Index remaining = width - word * kElementsPerWord;
#ifdef JAX_ATTN_BF16_DOT
  if constexpr (sizeof(Element) == 2) {
    return load_partial(from, remaining * 2);
  } else {
    return concatenate(load_as_float(from, remaining),
                       remaining > kLanes ? load_as_float(from + kLanes, remaining - kLanes) : Vec{});
  }
#else
  return load_as_float(from, remaining);
#endif
}

// A chunk is one, two or four consecutive vectors of words. Decoding loads keys and values by chunks, since converting
// a whole register of 8-bit numbers at once takes fewer instructions.
//
// Calls `body(word, vectors)` for the chunks of a row of `width` elements. `vectors` is a compile-time constant of up
// to kLargest. Only a chunk of one vector may be partial.
template <int kLargest, typename Body>
ALWAYS_INLINE void for_each_chunk(Index width, Body body, Index word = 0) {
  const Index end = kLargest == 1 ? words_for(width) : width / kElementsPerWord - (kLargest * kLanes - 1);
  for (; word < end; word += kLargest * kLanes) body(word, std::integral_constant<int, kLargest>());
  if constexpr (kLargest > 1) for_each_chunk<kLargest / 2>(width, body, word);
}

// `load_chunk` returns the numbers divided by this power of two, which saves a multiplication for each vector.
template <typename Element>
constexpr float kChunkFactor = 1;

template <typename Element>
ALWAYS_INLINE std::array<Vec, 2> load_two_vectors(const Element* from) {
  constexpr Index kWidth = 2 * kLanes * kElementsPerWord;
  return {load_words(from, 0, kWidth), load_words(from, kLanes, kWidth)};
}

#if defined(JAX_ATTN_AVX512_BF16)
// Byte kByte of the bfloat16 for each magnitude of an 8-bit dtype. A table of 128 bytes takes one instruction to read.
template <typename Element, int kByte>
alignas(64) constexpr std::array<std::uint8_t, 128> kBFloat16Bytes = [] {
  std::array<std::uint8_t, 128> table{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8, mantissa = code % 8;
    const float as_float8 = float(exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512;
    const float value = std::is_same_v<Element, std::int8_t> ? code
                        : code == 127                        ? std::numeric_limits<float>::quiet_NaN()
                                                             : as_float8;
    table[code] = std::bit_cast<std::uint32_t>(value) >> (16 + 8 * kByte) & 0xFF;
  }
  return table;
}();

template <typename Element>
  requires(sizeof(Element) == 1)
ALWAYS_INLINE std::array<Vec, 2> load_two_vectors(const Element* from) {
  constexpr bool kIsInteger = std::is_same_v<Element, std::int8_t>;
  // The bytes are so ordered that the two unpacks at the end leave them as they were.
  const __m512i bytes = _mm512_maskz_permutexvar_epi64(0xFF, __m512i{0, 4, 1, 5, 2, 6, 3, 7}, load<__m512i>(from));
  const __m512i magnitude = kIsInteger ? _mm512_abs_epi8(bytes) : bytes;
  const auto look_up = [=](const std::array<std::uint8_t, 128>& table) INLINE_LAMBDA {
    return _mm512_permutex2var_epi8(load<__m512i>(&table[0]), magnitude, load<__m512i>(&table[64]));
  };
  const __m512i low = look_up(kBFloat16Bytes<Element, 0>);
  __m512i high = look_up(kBFloat16Bytes<Element, 1>);
  // The magnitude of -128 wraps around to entry 0, but its high byte is 0x43. No other entry is below magnitude - 0x3D.
  if constexpr (kIsInteger) high = _mm512_max_epu8(high, _mm512_subs_epu8(magnitude, _mm512_set1_epi8(128 - 0x43)));
  high |= bytes & _mm512_set1_epi8(-128);
  return {Vec(_mm512_unpacklo_epi8(low, high)), Vec(_mm512_unpackhi_epi8(low, high))};
}
#elif defined(JAX_ATTN_AVX512) || defined(JAX_ATTN_AVX2)
template <>
constexpr float kChunkFactor<Float8> = kFloat8Factor;

ALWAYS_INLINE std::array<Vec, 2> load_two_vectors(const Float8* from) {
  using TwiceHalves = std::uint16_t __attribute__((vector_size(4 * kLanes)));
#ifdef JAX_ATTN_AVX512
  const TwiceHalves extended = TwiceHalves(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#else
  const TwiceHalves extended = TwiceHalves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#endif
  const TwiceHalves bits = float8_as_float16(extended);
  const auto [low, high] = load<std::array<Halves, 2> >(&bits);
  return {widen(low, Float16{}), widen(high, Float16{})};
}
#endif

template <int kVectors, typename Element>
ALWAYS_INLINE std::array<Vec, kVectors> load_chunk(const Element* row, Index word, Index width) {
  std::array<Vec, kVectors> chunk;
  if constexpr (kVectors == 1) {
    chunk[0] = load_words(row, word, width);
    if constexpr (kChunkFactor<Element> != 1) chunk[0] *= 1 / kChunkFactor<Element>;
  }
  UNROLLED for (int v = 0; v + 1 < kVectors; v += 2) {
    const auto [first, second] = load_two_vectors(row + (word + v * kLanes) * kElementsPerWord);
    chunk[v] = first, chunk[v + 1] = second;
  }
  return chunk;
}

}  // namespace
}  // namespace jax_attn::cpu
