// How the warps of a Hopper block divide into roles, and hand shared memory to one another.
//
// Warpgroup 0 is the producer: it moves data, and gives most of its registers to the consumers, which compute.
#pragma once

#include "ptx/barrier.cuh"
#include "tile/shared_tile.cuh"

constexpr int kConsumerGroups = Tiles::kThreads / 128 - 1, kConsumerWarps = 4 * kConsumerGroups;

DEVICE void become_producer() { release_registers<Tiles::kProducerRegisters>(); }
DEVICE void become_consumer() { claim_registers<Tiles::kConsumerRegisters>(); }

// Named barriers; __syncthreads has number 0.
enum BarrierId { kAllConsumers = 1, kFirstPingPong };

DEVICE void sync_consumers() { sync_at<32 * kConsumerWarps>(kAllConsumers); }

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
