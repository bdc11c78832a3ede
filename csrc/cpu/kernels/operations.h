// The elementwise operations of users' functions, with the meaning that XLA gives them.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/functions.h"

namespace jax_attn::cpu {
namespace {

template <typename V>
constexpr bool kIsFloat = std::is_same_v<V, Vec>;

// Integers wrap around, which C++ allows only to unsigned ones.
template <typename V>
ALWAYS_INLINE auto wrapping(V x) {
  return std::conditional_t<kIsFloat<V>, Vec, Words>(x);
}

// Towards zero. A double holds any quotient of integers closely enough for that. x / 0 has all bits set.
template <typename V>
ALWAYS_INLINE V quotient(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return a / b;
  } else {
    using Doubles = double __attribute__((vector_size(8 * kLanes)));
    const auto negates = std::is_same_v<V, Ints> ? Ints(b) == -1 : Ints{};
    const V divisor = (b == 0) | negates ? V{} + 1 : b;
    const V result =
        __builtin_convertvector(__builtin_convertvector(a, Doubles) / __builtin_convertvector(divisor, Doubles), V);
    return b == 0 ? ~V{} : negates ? V(-Words(a)) : result;
  }
}

// With the sign of `a`.
template <typename V>
ALWAYS_INLINE V remainder(V a, V b) {
  if constexpr (kIsFloat<V>) {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = std::fmod(a[lane], b[lane]);
    return a;
  } else {
    return V(Words(a) - Words(quotient(a, b)) * Words(b));
  }
}

template <typename V>
ALWAYS_INLINE V magnitude(V x) {
  if constexpr (kIsFloat<V>) {
    return abs(x);
  } else {
    return x < V{} ? V(-Words(x)) : x;
  }
}

// NaN if either is.
template <typename V>
ALWAYS_INLINE V least(V a, V b) {
  return ((a < b) | (a != a)) ? a : b;
}
template <typename V>
ALWAYS_INLINE V greatest(V a, V b) {
  return ((a > b) | (a != a)) ? a : b;
}

// Floats saturate, and NaN gives 0.
template <typename To, typename V>
ALWAYS_INLINE To to_integers(V x) {
  if constexpr (kIsFloat<V>) {
    using Limits = std::numeric_limits<std::remove_cvref_t<decltype(To{}[0])>>;
    const auto is_low = x <= float(Limits::min()), is_high = x >= float(Limits::max());
    const To within = __builtin_convertvector((is_low | is_high | (x != x)) ? Vec{} : x, To);
    return is_low ? To{} + Limits::min() : is_high ? To{} + Limits::max() : within;
  } else {
    return To(x);
  }
}

ALWAYS_INLINE Vec square_root(Vec x) {
#if defined(JAX_ATTN_AVX512)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(JAX_ATTN_AVX2)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// `table[indices]`, which lie within it.
ALWAYS_INLINE Words gather(const std::uint32_t* table, Words indices) {
#if defined(JAX_ATTN_AVX512)
  return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xFFFF, __m512i(indices), table, 4));
#elif defined(JAX_ATTN_AVX2)
  return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
#else
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = load<std::uint32_t>(table + indices[lane]);
  return indices;
#endif
}

// Calls `body` with a vector of that type.
template <typename Body>
ALWAYS_INLINE void with_type(Type type, Body body) {
  if (type == Type::kFloat) return body(Vec{});
  if (type == Type::kInt) return body(Ints{});
  body(Words{});
}

// Hands an elementwise instruction to `map`, as a function of vectors and a vector of its inputs' type.
// The lambdas have a capture: without one, GCC adds a plain function for each, and leaves out the instruction set.
template <typename Map>
ALWAYS_INLINE void dispatch(const Instruction& instruction, Map map) {
  const auto of_any = [&](auto function) { with_type(instruction.type, [&](auto type) { map(function, type); }); };
  const auto of_words = [&](auto function) { map(function, Words{}); };
  const auto of_floats = [&](auto function) { map(function, Vec{}); };

  // clang-format off
  switch (instruction.operation) {
    using enum Operation;
    case kAdd: return of_any([=](auto a, auto b) { return wrapping(a) + wrapping(b); });
    case kSub: return of_any([=](auto a, auto b) { return wrapping(a) - wrapping(b); });
    case kMul: return of_any([=](auto a, auto b) { return wrapping(a) * wrapping(b); });
    case kDiv: return of_any([=](auto a, auto b) { return quotient(a, b); });
    case kRem: return of_any([=](auto a, auto b) { return remainder(a, b); });
    case kNeg: return of_any([=](auto x) { return -wrapping(x); });
    case kAbs: return of_any([=](auto x) { return magnitude(x); });
    case kMin: return of_any([=](auto a, auto b) { return least(a, b); });
    case kMax: return of_any([=](auto a, auto b) { return greatest(a, b); });

    case kEq: return of_any([=](auto a, auto b) { return (a == b) & 1; });
    case kNe: return of_any([=](auto a, auto b) { return (a != b) & 1; });
    case kLt: return of_any([=](auto a, auto b) { return (a < b) & 1; });
    case kLe: return of_any([=](auto a, auto b) { return (a <= b) & 1; });
    case kSelect: return of_words([=](Words condition, Words a, Words b) { return condition != 0 ? a : b; });

    case kAnd: return of_words([=](Words a, Words b) { return a & b; });
    case kOr: return of_words([=](Words a, Words b) { return a | b; });
    case kXor: return of_words([=](Words a, Words b) { return a ^ b; });
    case kShiftLeft: return of_words([=](Words a, Words by) { return by < 32 ? a << (by & 31) : Words{}; });
    case kShiftRightLogical: return of_words([=](Words a, Words by) { return by < 32 ? a >> (by & 31) : Words{}; });
    case kShiftRightArithmetic: return of_words([=](Words a, Words by) { return Ints(a) >> Ints(least(by, Words{} + 31)); });

    case kToFloat: return of_any([=](auto x) { return __builtin_convertvector(x, Vec); });
    case kToInt: return of_any([=](auto x) { return to_integers<Ints>(x); });
    case kToUInt: return of_any([=](auto x) { return to_integers<Words>(x); });
    case kToBFloat16: return of_floats([=](Vec x) { return widen(narrow(x, BFloat16{}), BFloat16{}); });
    case kToFloat16: return of_floats([=](Vec x) { return widen(narrow(x, Float16{}), Float16{}); });

    case kFloor: return of_floats([=](Vec x) { return floor(x); });
    case kRound: return of_floats([=](Vec x) { return round(x); });
    case kSqrt: return of_floats([=](Vec x) { return square_root(x); });
    case kExp: return of_floats([=](Vec x) { return exp_of_any(x); });
    case kLog: return of_floats([=](Vec x) { return log(x); });
    case kTanh: return of_floats([=](Vec x) { return tanh(x); });
    case kSin: return of_floats([=](Vec x) { return sine(x, 0); });
    case kCos: return of_floats([=](Vec x) { return sine(x, 1); });
    default: return;
  }
  // clang-format on
}

}  // namespace
}  // namespace jax_attn::cpu
