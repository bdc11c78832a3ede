// Plain C++, which both NVRTC and the host's compiler build. Each line that starts with `*out++` is one result.
#ifndef __CUDACC__
#include <math.h>
#include <string.h>
#define __device__
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kCount = 1024;
__device__ const short kPrimes[] = {2, -3, 5, -7, 11, -13, 17, -19};

// The bits of a number. Neither the payload of a NaN nor the sign of a zero is portable.
__device__ u64 Bits(double value) {
  u64 bits;
  memcpy(&bits, &value, 8);
  return value != value ? 1 : value == 0 ? 0 : bits;
}

__device__ u32 Switch(u32 selector, u32 a) {
  switch (selector % 9) {
    case 0:
      return a / 3;
    case 1:
      return a * a;
    case 2:
      return a % 7;
    case 3:
      a ^= selector;
    case 4:
      return a >> 3;
    case 6:
      return ~a;
    case 7:
      return a / (selector | 1);
    default:
      return 5;
  }
}

__device__ u32 Collatz(u32 n) {
  u32 steps = 0;
  for (n = n % 100 + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}

__device__ u32 Histogram(u64 digits, u32 bin) {
  u8 counts[16] = {};
  for (; digits; digits /= 16) ++counts[digits % 16];
  return counts[bin % 16];
}

__device__ void Evaluate(const u64* integers, const float* floats, u64* out) {
  const u64 A = integers[0], B = integers[kCount], C = integers[2 * kCount];
  const u32 a = A, b = B, c = C;
  const int i = a, j = b;
  const i64 I = A, J = B;
  const short h = a, g = b;
  const float x = floats[0], y = floats[kCount], z = floats[2 * kCount];
  *out++ = a * b + c;
  *out++ = A * B - C;
  *out++ = u64(a) * b + C;
  *out++ = i64(i) * j;
  *out++ = u64(a) * b >> 32;
  *out++ = u32(i64(i) * j >> 32);
  *out++ = b ? a / b : 0;
  *out++ = b ? a % b : 0;
  *out++ = j && j != -1 ? i / j : 0;
  *out++ = j && j != -1 ? i % j : 0;
  *out++ = B ? A / B + A % B : 0;
  *out++ = J && J != -1 ? I / J ^ I % J : 0;
  *out++ = i / 7 + i % 96 + i / 64;
  *out++ = a / 24 + a % 5;
  *out++ = I / 1000 + A / 7;
  *out++ = a << b % 32 | a >> c % 32;
  *out++ = i >> b % 32;
  *out++ = A << b % 64 ^ A >> c % 64 ^ I >> a % 64;
  *out++ = a << 5 | a >> 27;
  *out++ = a << b % 32 | a >> -b % 32;
  *out++ = A << 13 | A >> 51;
  *out++ = a >> 7 & 0x1f;
  *out++ = int(a << 9) >> 20;
  *out++ = I << 9 >> 40;
  *out++ = (a & 0xffff00ff) | (b & 0xff) << 8;
  *out++ = (a & 0xffff) | b << 16;
  *out++ = a >> 24 | (a >> 8 & 0xff00) | (a << 8 & 0xff0000) | a << 24;
  *out++ = (a & ~b) ^ (c | a);
  *out++ = i < j ? i : j;
  *out++ = a > b ? a : b;
  *out++ = I > J ? I : J;
  *out++ = A < B ? A : B;
  *out++ = i < 0 ? -a : a;
  *out++ = (i < j) + 2 * (a <= b) + 4 * (I >= J) + 8 * (A > B) + 16 * (h < g) + 32 * (u16(h) > u16(g));
  *out++ = (a == b) != (i < 0) || (c & 1 && !(A < C));
  *out++ = short(h * g + 3);
  *out++ = h * g;
  *out++ = u16(h) / 10 + u8(a) % 3 + (h >> 3);
  *out++ = (signed char)a + u8(b);
  *out++ = reinterpret_cast<const signed char*>(integers)[b % 8] + reinterpret_cast<const u8*>(integers)[c % 8];
  *out++ = kPrimes[a % 8];
  *out++ = Switch(b, a);
  *out++ = Collatz(a);
  *out++ = Histogram(A, b);
  *out++ = Bits(x + y);
  *out++ = Bits(x * y);
  *out++ = Bits(x / y);
  *out++ = Bits(1 / z - x);
  *out++ = Bits(fmaf(x, -y, z));
  *out++ = Bits(sqrtf(fabsf(x)));
  *out++ = Bits(fmaxf(fmaxf(x, y), z));
  *out++ = Bits(fminf(x, y));
  *out++ = Bits(copysignf(x, y));
  *out++ = Bits(floorf(x)) ^ Bits(ceilf(y)) >> 1 ^ Bits(truncf(z)) >> 2;
  *out++ = Bits(rintf(x));
  *out++ = Bits(roundf(x));
  *out++ = (x < y) + 2 * (x <= y) + 4 * (x == y) + 8 * (x != y) + 16 * !(x > y) + 32 * !(x >= y);
  *out++ = bool(isnan(x)) + 2 * bool(isinf(y)) + 4 * bool(isfinite(x));
  *out++ = fabsf(x) < 1e9f ? int(x) : 0;
  *out++ = x >= 0 && x < 1e18f ? u64(x) : 0;
  *out++ = Bits(float(i)) ^ Bits(float(b)) >> 1;
  *out++ = Bits(float(I)) ^ Bits(float(B)) >> 1;
  *out++ = Bits(double(I)) ^ Bits(double(B)) >> 1;
  *out++ = Bits(float(h) / u8(b));
  *out++ = Bits(fma(double(x), double(y), 0.1) / z);
  *out++ = Bits(float(double(x) / 3.7));
}

#ifdef __CUDACC__
extern "C" __global__ void probe(const u64* integers, const float* floats, u64* out) {
  const int t = blockIdx.x * blockDim.x + threadIdx.x;
  Evaluate(integers + t, floats + t, out + 128 * t);
}
#else
extern "C" void probe(const u64* integers, const float* floats, u64* out) {
  for (int t = 0; t < kCount; ++t) Evaluate(integers + t, floats + t, out + 128 * t);
}
#endif
