// Hopper's fences and barriers.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/wait.cuh"
#include "ptx/warp.cuh"

// Makes the thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders TMA's later accesses to global memory after all that the thread has written or acquired.
DEVICE void fence_global_for_async_units() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Named barriers.
template <int kThreads>
DEVICE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads>
DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// An mbarrier whose arrivals are whole warps.
class Mbarrier {
 public:
  DEVICE unsigned address() const { return shared_address(&state_); }

  // One thread calls this, and then `fence_for_async_units` and a barrier of the block.
  DEVICE void initialise(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }

  // One thread calls this, ahead of its warp's arrival: the phase also waits for so many bytes from TMA.
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  DEVICE void arrive() {
    __syncwarp();
    if (elected()) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. A fresh barrier has just ended an odd one.
  DEVICE void wait(unsigned parity) {
    asm volatile(BOUNDED_WAIT("mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n", "")
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }

 private:
  uint64 state_;
};
