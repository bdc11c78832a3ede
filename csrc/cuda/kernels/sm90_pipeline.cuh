// How the warps of a Hopper block divide into roles, and hand shared memory to one another.
//
// Warpgroup 0 is the producer: it moves data, and gives most of its registers to the consumers, which compute.
#pragma once

#include "shared_tile.cuh"

constexpr int kConsumerGroups = Tiles::kThreads / 128 - 1, kConsumerWarps = 4 * kConsumerGroups;

DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Tiles::kProducerRegisters)); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Tiles::kConsumerRegisters)); }

// True in one lane of the warp, the same one every time.
DEVICE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Makes the thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders TMA's later accesses to global memory after all that the thread has written or acquired.
DEVICE void fence_global_for_async_units() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Named barriers; __syncthreads has number 0.
enum BarrierId { kAllConsumers = 1, kFirstTurn };

template <int kThreads>
DEVICE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads>
DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
DEVICE void sync_consumers() { sync_at<32 * kConsumerWarps>(kAllConsumers); }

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
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64 state_;
};

// The barriers of kStages buffers that go round between writers and readers. Writers wait on `empty` and signal `full`;
// readers do the converse.
template <int kStages>
struct Pipeline {
  Mbarrier full[kStages], empty[kStages];

  DEVICE void initialise(int writer_warps, int reader_warps) {
    UNROLLED_FOR (int stage = 0; stage < kStages; ++stage) {
      full[stage].initialise(writer_warps);
      empty[stage].initialise(reader_warps);
    }
  }
};

enum class Role { kWriter, kReader };

// A warp's place in a pipeline. It holds one stage at a time, from `acquire` to `release`.
template <Role kRole, int kStages>
class Cursor {
  static constexpr bool kWrites = kRole == Role::kWriter;

 public:
  DEVICE explicit Cursor(Pipeline<kStages>& pipeline) : pipeline_(pipeline) {}

  DEVICE int stage() const { return count_ % kStages; }
  DEVICE Mbarrier& full() const { return pipeline_.full[stage()]; }
  DEVICE Mbarrier& empty() const { return pipeline_.empty[stage()]; }

  DEVICE void acquire() const { (kWrites ? empty() : full()).wait(count_ / kStages % 2 ^ kWrites); }

  DEVICE void release() {
    (kWrites ? full() : empty()).arrive();
    ++count_;
    if constexpr (kStages & (kStages - 1)) count_ = count_ == 2 * kStages ? 0 : count_;
  }

 private:
  Pipeline<kStages>& pipeline_;
  unsigned count_ = 0;
};

template <int kStages>
using Writer = Cursor<Role::kWriter, kStages>;
template <int kStages>
using Reader = Cursor<Role::kReader, kStages>;

// Room for kStages tiles, as a member of a kernel's shared-memory struct. Tiles come first there, so all are aligned.
template <class Tile, int kStages = 1>
class Buffers {
  static_assert(Tile::kBytes % 1024 == 0);

 public:
  DEVICE Tile operator[](int stage) const { return Tile{shared_address(bytes_)}.stage(stage); }

 private:
  unsigned char bytes_[kStages ? kStages * Tile::kBytes : 1];
};
