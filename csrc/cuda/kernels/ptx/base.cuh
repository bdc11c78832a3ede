// The few words that all the kernels' files use. This folder holds all their inline PTX.
//
// Every kernel's source begins with text that jax_attn/_backends/cuda/source.py writes: `Parameters`, the kernel's one
// argument; `Element`, the inputs' type; and the compile-time constants in `Options` and `Tiles`.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for

using int64 = long long;
using uint64 = unsigned long long;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// Hands a compile-time flag to a generic lambda.
template <bool kFlag>
struct Flag {
  static constexpr bool value = kFlag;
};

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2E = 1.4426950408889634f;

DEVICE constexpr int ceil_div(int size, int step) { return (unsigned(size) + step - 1) / step; }

// Removes the fastest-varying coordinate from a flat index.
DEVICE int take(unsigned& index, unsigned size) {
  const int coordinate = index % size;
  index /= size;
  return coordinate;
}

// Half-open.
struct Range {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE Range below(int limit) const { return {begin, min(end, limit)}; }
};
