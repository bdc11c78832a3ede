// Shared and global memory, with the checks on bounds, alignment and races.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "ordering.h"

namespace simulator {

struct Warp;

// Atomic accesses, which include the relaxed and the volatile, do not race with each other.
enum class Mode : u8 { kRead, kAtomicRead, kWrite, kAtomicWrite, kAtomicFloatAdd };
inline bool Writes(Mode mode) { return mode >= Mode::kWrite; }
inline bool IsAtomic(Mode mode) { return mode != Mode::kRead && mode != Mode::kWrite; }

struct Access {
  const Warp& warp;
  Mask lanes;  // All of these must know of every earlier access that conflicts.
  u32 pc;
  Mode mode;
  u32 agent, time;  // The event that later accesses must know of.
  bool async_proxy = false;
  bool noncoherent = false;   // ld.global.nc.
  const u8* value = nullptr;  // What a store will write: racing stores of one value are allowed.
};

class SharedMemory {
 public:
  void Reset(u32 start, u32 end);
  // Checks the bounds and the alignment only.
  u8* At(u32 address, u32 size, Mask lanes = 0);
  // An access of up to 16 bytes, aligned to its size.
  u8* Touch(const Access& access, u32 address, u32 size);

 private:
  struct Record {
    u32 time, pc;
    Mask agents;  // Bit i stands for the agent `first_agent + i`.
    u16 first_agent, bytes;
    Mode mode;
    bool async_proxy;
  };
  // The accesses to 16 bytes that no later write has superseded.
  struct History {
    std::vector<Record> writes, reads;
  };
  void CheckWrites(const Access& access, u32 address, u32 size, u16 bytes);
  [[noreturn]] void Race(const Access& access, u32 address, const Record& earlier, int agent, bool unfenced = false);

  u32 start_;
  std::vector<u8> data_;
  std::vector<History> histories_;
};

// The wavefronts beyond the fewest possible, when `lanes` each access `size` bytes.
int ExcessWavefronts(const u32 (&addresses)[kLanes], Mask lanes, int size);

class GlobalMemory {
 public:
  struct Region {
    u64 address, size, writeable;
  };
  struct Event {
    u32 agent, time;
  };
  using Releases = std::map<u32, std::shared_ptr<const Clock>>;  // What is known of each block.
  struct Acquisition : Event {
    Releases releases;
    std::optional<Event> proxy_fence;  // The first after it. Bulk copies know only what has been fenced.
  };
  // What the threads of one block have learnt of the others.
  struct Outlook {
    u32 block;
    std::vector<Acquisition> acquisitions;
    std::map<u32, Releases> awaiting_fence;  // Seen by a thread's relaxed load.
    std::map<u32, Releases> last_acquired;   // By each thread, so that polling again adds nothing.
  };

  GlobalMemory(const Region* regions, int count);
  // Until the next call, all accesses are this block's.
  void Enter(Outlook& outlook) { own_ = &outlook; }

  // An access of any size. The caller checks its alignment.
  u8* Touch(const Access& access, u64 address, u32 size);

  // Ordering between blocks, through a flag or a counter at `address`.
  void Publish(Warp& warp, int lane, u64 address, bool release, bool read_modify_write);
  void Observe(Warp& warp, int lane, u64 address, bool acquire);
  void Fence(Warp& warp, Mask lanes);
  void FenceProxy(Warp& warp, Mask lanes);

  u64 unordered_additions = 0, added_bytes = 0, added_sectors = 0, copied_bytes = 0;

 private:
  struct Record {
    u32 block, time, pc;
    u16 agent;
    u8 bytes;
    Mode mode;
  };
  struct History {  // Of four bytes.
    Record write, read;
  };
  struct Array : Region {
    int index;
    std::unique_ptr<History[], void (*)(void*)> histories;
  };
  Array& Find(const Access& access, u64 address, u32 size);
  bool Ordered(const Access& access, const Record& earlier) const;
  static void Merge(Releases& into, const Releases& from);

  std::vector<Array> arrays_;
  std::map<u64, Releases> flags_;
  Outlook* own_ = nullptr;
};

}  // namespace simulator
