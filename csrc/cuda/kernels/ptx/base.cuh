// Basic macros, types and helpers for all kernels. All inline PTX is in this folder.
//
// Every kernel's source begins with text that jax_attn/_backends/cuda/source.py generates: `Parameters`, the kernel's
// one argument; `Element`, the inputs' type; and the compile-time constants in `Options` and `Tiles`.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for

using int64 = long long;
using uint64 = unsigned long long;

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

// Like std::bool_constant: passes a compile-time flag to a generic lambda.
template <bool kValue>
struct BoolConstant {
  static constexpr bool value = kValue;
};

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2E = 1.4426950408889634f;

DEVICE constexpr int ceil_div(int size, int divisor) { return (unsigned(size) + divisor - 1) / divisor; }

// Returns the fastest-varying coordinate of a flat index, whose axis has `size` entries, and divides it out of the
// index.
DEVICE int pop_coordinate(unsigned& index, unsigned size) {
  const int coordinate = index % size;
  index /= size;
  return coordinate;
}

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE Range clamp_end(int limit) const { return {begin, min(end, limit)}; }

  // One of `parts` consecutive parts. They are equally long, but for the last ones, which may be shorter or empty.
  DEVICE Range part(int index, int parts) const {
    const int size = ceil_div(end - begin, parts);
    return {max(begin, begin + index * size), min(end, begin + (index + 1) * size)};
  }
};
