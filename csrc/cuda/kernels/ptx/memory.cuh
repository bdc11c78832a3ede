// Loads, stores and copies that threads make themselves. A shared-memory address is 32 bits.
#pragma once

#include "ptx/base.cuh"

// kBytes of read-only global memory, or 0 unless `wanted`. It is predicated rather than branched around.
template <int kBytes>
DEVICE auto load_if(bool wanted, const void* address) {
#define PREDICATED_LOAD(type, constraint)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
               : constraint(bits)                                                           \
               : "l"(address), "r"(int(wanted)))
  if constexpr (kBytes == 8) {
    uint64 bits = 0;
    PREDICATED_LOAD("u64", "+l");
    return bits;
  } else {
    unsigned bits = 0;
    if constexpr (kBytes == 2) PREDICATED_LOAD("u16", "+r");
    if constexpr (kBytes == 4) PREDICATED_LOAD("u32", "+r");
    return bits;
  }
#undef PREDICATED_LOAD
}

// Adds to one number, or on Hopper and newer to four neighbours, atomically.
DEVICE void add_one(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}
DEVICE void add_one(int64* address, int64 value) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void add_four(float* address, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

// For the counters that `wait_until_equal` reads.
DEVICE void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
DEVICE void increment_release(int* address) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(address) : "memory");
}

extern __shared__ __align__(1024) unsigned char shared_memory[];

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void store_shared(unsigned address, unsigned word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE unsigned load_shared(unsigned address) {
  unsigned word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

DEVICE void store_shared_pair(unsigned address, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(low), "f"(high) : "memory");
}

DEVICE void store_shared(unsigned address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

// The first kBytes of the result.
template <int kBytes>
DEVICE uint4 load_shared_bytes(unsigned address) {
  uint4 words = {};
  if constexpr (kBytes == 4) {
    words.x = load_shared(address);
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  }
  return words;
}

// Four 8 x 8 matrices of 16-bit elements. Each eight lanes give the addresses of one's rows.
template <bool kTranspose>
DEVICE void load_matrices(unsigned (&words)[4], unsigned address) {
#define LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(address)                                                          \
               : "memory")
  if constexpr (kTranspose) LDMATRIX(".trans");
  if constexpr (!kTranspose) LDMATRIX("");
#undef LDMATRIX
}

DEVICE void store_matrices(unsigned address, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Starts to copy 4, 8 or 16 bytes to shared memory. Unless they are `wanted`, nothing is read, and zeros arrive.
template <int kBytes>
DEVICE void copy_async(unsigned to, const void* from, bool wanted) {
#define COPY(cache)                                                                                      \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), \
               "r"(wanted ? kBytes : 0)                                                                  \
               : "memory")
  if constexpr (kBytes == 16) COPY("cg");
  if constexpr (kBytes != 16) COPY("ca");
#undef COPY
}
DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
