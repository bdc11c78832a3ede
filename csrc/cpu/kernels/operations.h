// The elementwise operations of users' functions, with the meaning that XLA gives them.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/vector_math.h"

namespace jax_attn::cpu {
namespace {

template <typename V>
constexpr bool kIsFloat = std::is_same_v<V, Vec>;

// Casts integers to unsigned, because XLA's integers wrap on overflow and C++'s signed ones may not.
template <typename V>
ALWAYS_INLINE auto wrapping(V x) {
  return std::conditional_t<kIsFloat<V>, Vec, Words>(x);
}

// Integer division rounds towards zero, and is done in double, which is precise enough. x / 0 has all bits set.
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

// The result has the sign of `a`.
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

// `minimum` and `maximum` return NaN if either argument is NaN.
template <typename V>
ALWAYS_INLINE V minimum(V a, V b) {
  return ((a < b) | (a != a)) ? a : b;
}
template <typename V>
ALWAYS_INLINE V maximum(V a, V b) {
  return ((a > b) | (a != a)) ? a : b;
}

// Converts to an integer type. Floats saturate, and NaN gives 0.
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

// Returns `table[indices]`. The indices must be in bounds.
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

// Calls `body` with a zero vector whose C++ type matches `type`.
template <typename Body>
ALWAYS_INLINE void with_type(Type type, Body body) {
  if (type == Type::kFloat) return body(Vec{});
  if (type == Type::kInt) return body(Ints{});
  body(Words{});
}

// Calls `map(function, zero)`, where `function` computes the instruction on vectors and `zero` has its inputs' type.
// The lambdas must have a capture: otherwise GCC also emits a plain function for each, without the instruction set.
template <typename Map>
ALWAYS_INLINE void dispatch(const Instruction& instruction, Map map) {
  const auto map_any_type = [&](auto function) {
    with_type(instruction.type, [&](auto type) { map(function, type); });
  };
  const auto map_words = [&](auto function) { map(function, Words{}); };
  const auto map_floats = [&](auto function) { map(function, Vec{}); };

  // clang-format off
  switch (instruction.operation) {
    using enum Operation;
    case kAdd: return map_any_type([=](auto a, auto b) { return wrapping(a) + wrapping(b); });
    case kSub: return map_any_type([=](auto a, auto b) { return wrapping(a) - wrapping(b); });
    case kMul: return map_any_type([=](auto a, auto b) { return wrapping(a) * wrapping(b); });
    case kDiv: return map_any_type([=](auto a, auto b) { return quotient(a, b); });
    case kRem: return map_any_type([=](auto a, auto b) { return remainder(a, b); });
    case kNeg: return map_any_type([=](auto x) { return -wrapping(x); });
    case kAbs: return map_any_type([=](auto x) { return magnitude(x); });
    case kMin: return map_any_type([=](auto a, auto b) { return minimum(a, b); });
    case kMax: return map_any_type([=](auto a, auto b) { return maximum(a, b); });

    case kEq: return map_any_type([=](auto a, auto b) { return (a == b) & 1; });
    case kNe: return map_any_type([=](auto a, auto b) { return (a != b) & 1; });
    case kLt: return map_any_type([=](auto a, auto b) { return (a < b) & 1; });
    case kLe: return map_any_type([=](auto a, auto b) { return (a <= b) & 1; });
    case kSelect: return map_words([=](Words condition, Words a, Words b) { return condition != 0 ? a : b; });

    case kAnd: return map_words([=](Words a, Words b) { return a & b; });
    case kOr: return map_words([=](Words a, Words b) { return a | b; });
    case kXor: return map_words([=](Words a, Words b) { return a ^ b; });
    case kShiftLeft: return map_words([=](Words a, Words by) { return by < 32 ? a << (by & 31) : Words{}; });
    case kShiftRightLogical: return map_words([=](Words a, Words by) { return by < 32 ? a >> (by & 31) : Words{}; });
    case kShiftRightArithmetic: return map_words([=](Words a, Words by) { return Ints(a) >> Ints(minimum(by, Words{} + 31)); });

    case kToFloat: return map_any_type([=](auto x) { return __builtin_convertvector(x, Vec); });
    case kToInt: return map_any_type([=](auto x) { return to_integers<Ints>(x); });
    case kToUInt: return map_any_type([=](auto x) { return to_integers<Words>(x); });
    case kToBFloat16: return map_floats([=](Vec x) { return widen(narrow(x, BFloat16{}), BFloat16{}); });
    case kToFloat16: return map_floats([=](Vec x) { return widen(narrow(x, Float16{}), Float16{}); });

    case kFloor: return map_floats([=](Vec x) { return floor(x); });
    case kRound: return map_floats([=](Vec x) { return round(x); });
    case kSqrt: return map_floats([=](Vec x) { return square_root(x); });
    case kExp: return map_floats([=](Vec x) { return exp_full_range(x); });
    case kLog: return map_floats([=](Vec x) { return log(x); });
    case kTanh: return map_floats([=](Vec x) { return tanh(x); });
    case kSin: return map_floats([=](Vec x) { return sine(x, 0); });
    case kCos: return map_floats([=](Vec x) { return sine(x, 1); });
    default: return;
  }
  // clang-format on
}

}  // namespace
}  // namespace jax_attn::cpu
