// Hopper's fences and barriers.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/wait.cuh"
#include "ptx/warp.cuh"

// Makes the thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_proxy_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders TMA's later accesses to global memory after all that the thread has written or acquired.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Hardware barrier number `barrier`, shared by kThreads threads. `sync` arrives and waits; `arrive` does not wait.
template <int kThreads>
DEVICE void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads>
DEVICE void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// An mbarrier that counts one arrival for each warp.
class Mbarrier {
 public:
  DEVICE unsigned address() const { return shared_address(&state_); }

  // One thread calls this, followed by `fence_proxy_async_shared` and __syncthreads.
  DEVICE void init(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }

  // Makes the current phase also wait for `bytes` from TMA. One thread calls this, before its warp arrives.
  DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  DEVICE void arrive() {
    __syncwarp();
    if (elect_one()) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Waits until the phase with this parity is complete. On a fresh barrier, parity 1 returns at once.
  DEVICE void wait(unsigned parity) {
    asm volatile(BOUNDED_WAIT("mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n", "")
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }

 private:
  uint64 state_;
};
