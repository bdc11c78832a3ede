// Per-thread loads, stores, atomics and cp.async copies. Shared-memory addresses are 32-bit integers.
#pragma once

#include "ptx/base.cuh"

// Loads kBytes of read-only global memory if `predicate` holds, and otherwise returns 0. It compiles to no branch.
template <int kBytes>
DEVICE auto predicated_load(bool predicate, const void* address) {
#define PREDICATED_LOAD(type, constraint)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1]; }" \
               : constraint(bits)                                                           \
               : "l"(address), "r"(int(predicate)))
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

// Atomic additions to global memory that return nothing. The form for four consecutive floats needs Hopper or newer.
DEVICE void atomic_add(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}
DEVICE void atomic_add(int64* address, int64 value) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void atomic_add_v4(float* address, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

// Release writes to the counters that `wait_until_equal` polls.
DEVICE void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
DEVICE void atomic_increment_release(int* address) {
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

// Loads 4, 8 or 16 bytes of shared memory into the first words of the result.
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

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the row addresses of matrix i.
template <bool kTranspose>
DEVICE void ldmatrix(unsigned (&words)[4], unsigned address) {
#define LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(address)                                                          \
               : "memory")
  if constexpr (kTranspose) LDMATRIX(".trans");
  if constexpr (!kTranspose) LDMATRIX("");
#undef LDMATRIX
}

DEVICE void stmatrix(unsigned address, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Starts to copy 4, 8 or 16 bytes to shared memory. If `predicate` is false, it reads nothing and writes zeros.
template <int kBytes>
DEVICE void cp_async(unsigned destination, const void* source, bool predicate) {
#define COPY(cache)                                                                                                 \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(kBytes), \
               "r"(predicate ? kBytes : 0)                                                                          \
               : "memory")
  if constexpr (kBytes == 16) COPY("cg");
  if constexpr (kBytes != 16) COPY("ca");
#undef COPY
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Groups the thread's copies so far, and waits until at most its kPending latest groups are in flight.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
