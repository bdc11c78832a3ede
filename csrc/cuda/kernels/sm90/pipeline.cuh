// Warp specialisation on Hopper, and the mbarrier pipelines that pass shared-memory buffers between warps.
//
// Warpgroup 0 is the producer: it moves data, and gives most of its registers to the consumers, which compute.
#pragma once

#include "ptx/barrier.cuh"
#include "tile/shared_tile.cuh"

constexpr int kConsumerWarpgroups = Tiles::kThreads / 128 - 1, kConsumerWarps = 4 * kConsumerWarpgroups;

DEVICE void become_producer() { setmaxnreg_dec<Tiles::kProducerRegisters>(); }
DEVICE void become_consumer() { setmaxnreg_inc<Tiles::kConsumerRegisters>(); }

// Named barriers; __syncthreads has number 0.
enum BarrierId { kAllConsumers = 1, kFirstPingPong, kAllProducers = kFirstPingPong + kConsumerWarpgroups };

DEVICE void sync_consumers() { named_barrier_sync<32 * kConsumerWarps>(kAllConsumers); }
DEVICE void sync_producers() { named_barrier_sync<128>(kAllProducers); }

// The barriers of a ring of kStages buffers. Writers wait on `empty` and signal `full`; readers wait on `full` and
// signal `empty`.
template <int kStages>
struct Pipeline {
  Mbarrier full[kStages], empty[kStages];

  DEVICE void init(int writer_warps, int reader_warps) {
    UNROLLED_FOR (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writer_warps);
      empty[stage].init(reader_warps);
    }
  }
};

enum class Role { kWriter, kReader };

// A warp's stage and phase in a pipeline. It holds one stage at a time, from `acquire` to `release`.
template <Role kRole, int kStages>
class PipelineState {
  static constexpr bool kWrites = kRole == Role::kWriter;

 public:
  DEVICE explicit PipelineState(Pipeline<kStages>& pipeline) : pipeline_(pipeline) {}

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
using PipelineWriter = PipelineState<Role::kWriter, kStages>;
template <int kStages>
using PipelineReader = PipelineState<Role::kReader, kStages>;

// Storage for kStages tiles in a kernel's SharedStorage. Such members must come first there, which keeps them 1024-byte
// aligned.
template <class Tile, int kStages = 1>
class StageBuffers {
  static_assert(Tile::kBytes % 1024 == 0);

 public:
  DEVICE Tile operator[](int stage) const { return Tile{shared_address(bytes_)}.stage(stage); }

 private:
  unsigned char bytes_[kStages ? kStages * Tile::kBytes : 1];
};
