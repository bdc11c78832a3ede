// Scalars, lanes and conversions.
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

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2E = 1.4426950408889634f;

DEVICE constexpr int ceil_div(int size, int step) { return (unsigned(size) + step - 1) / step; }

// Half-open.
struct Range {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE Range below(int limit) const { return {begin, min(end, limit)}; }
};

// A kernel that spills is compiled again as FRUGAL. What depends on the thread is then worked out where it is needed,
// and not kept in registers across the walk.
DEVICE unsigned thread_index() {
  unsigned index = threadIdx.x;
#ifdef FRUGAL
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

DEVICE int lane_index() { return thread_index() % 32; }

// A value that all lanes share, through a shuffle, so that the compiler knows it.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

DEVICE bool any_lane(bool condition) { return __ballot_sync(kAllLanes, condition) != 0; }

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// The four lanes of a quad share the rows of a fragment.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The instruction is good to 11 bits, which would show in any element finer than bfloat16.
DEVICE float fast_tanh(float x) {
  if constexpr (kSame<Element, BFloat16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    // Near 0 the exponential's form cancels, and the series takes over. Either is good to 17 bits.
    float inverse = fast_exp2(2 * kLog2E * x) + 1;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    return fabsf(x) < 0.0625f ? fmaf(x * x, x * (-1.0f / 3), x) : fmaf(inverse, -2, 1);
  }
}

// Two floats as two 16-bit numbers in one word.
template <class T>
DEVICE unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The T in the low bits of a word.
template <class T>
DEVICE float to_float(unsigned bits) {
  if constexpr (kSame<T, Float16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
  } else {
    return __uint_as_float(kSame<T, BFloat16> ? bits << 16 : bits);
  }
}

// kBytes of read-only global memory, or 0 unless `wanted`. It is predicated rather than branched around, and pure, so
// that an element-by-element loop which repeats an address loads it once.
template <int kBytes>
DEVICE auto load_if(bool wanted, const void* address) {
#define PREDICATED_LOAD(type, constraint)                                          \
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
      : constraint(bits)                                                           \
      : "l"(address), "r"(int(wanted)))
  if constexpr (kBytes == 8) {
    uint64 bits = 0;
    PREDICATED_LOAD("u64", "+l");
    return bits;
  } else {
    unsigned bits = 0;
    if constexpr (kBytes == 1) PREDICATED_LOAD("u8", "+r");
    if constexpr (kBytes == 2) PREDICATED_LOAD("u16", "+r");
    if constexpr (kBytes == 4) PREDICATED_LOAD("u32", "+r");
    return bits;
  }
#undef PREDICATED_LOAD
}

// Row `row` of one head of a query-like or key-like array, in either layout.
template <class Tensor>
DEVICE auto* row_of(const Tensor& tensor, int example, int head, int row) {
  return tensor.data + example * tensor.batch + head * tensor.head + row * tensor.row;
}

// Where one head's part of a [batch, heads, length] array begins.
DEVICE int64 head_start(const Parameters& p, int example, int head, int length = 1) {
  return (int64(example) * p.heads + head) * length;
}
