#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

// The first of the agents whose event the access does not know of, or -1.
int FirstUnknown(const Access& access, u32 first_agent, Mask agents, u32 time) {
  for (int i : LanesOf{agents}) {
    if (!access.warp.knowledge.Knows(access.lanes, first_agent + i, time)) return first_agent + i;
  }
  return -1;
}

}  // namespace

void SharedMemory::Reset(u32 start, u32 end) {
  start_ = start;
  data_.assign(end, 0xff);  // NaN in every floating-point format.
  histories_.resize((end + 15) / 16);
  for (History& history : histories_) history.writes.clear(), history.reads.clear();
}

u8* SharedMemory::At(u32 address, u32 size, Mask lanes) {
  if (address < start_ || u64{address} + size > data_.size()) {
    Fail(lanes, "out of bounds: %u bytes at shared address %u, and the block has %u to %zu", size, address, start_,
         data_.size());
  }
  if (address & (size - 1)) Fail(lanes, "misaligned: %u bytes at shared address %u", size, address);
  return &data_[address];
}

void SharedMemory::Race(const Access& access, u32 address, const Record& earlier, int agent, bool unfenced) {
  const char* verb = Writes(access.mode) ? "write" : "read";
  const std::string other = DescribeAgent(agent, access.warp.block_warps);
  if (unfenced) {
    Fail(access.lanes,
         "missing fence.proxy.async between this %s of shared address %u and the ordinary write by %s at <@%u>", verb,
         address, other.c_str(), earlier.pc);
  }
  Fail(access.lanes, "race on shared address %u: no wait or barrier orders this %s after the %s by %s at <@%u>",
       address, verb, Writes(earlier.mode) ? "write" : "read", other.c_str(), earlier.pc);
}

void SharedMemory::CheckWrites(const Access& access, u32 address, u32 size, u16 bytes) {
  std::vector<Record>& writes = histories_[address / 16].writes;
  for (Record& earlier : writes) {
    if (!(earlier.bytes & bytes)) continue;
    const int agent = FirstUnknown(access, earlier.first_agent, earlier.agents, earlier.time);
    if (agent < 0) {
      if (access.async_proxy && !earlier.async_proxy) {
        const int unfenced = FirstUnknown(access, earlier.first_agent + kFenced, earlier.agents, earlier.time);
        if (unfenced >= 0) Race(access, address, earlier, unfenced - kFenced, true);
      }
      if (Writes(access.mode)) earlier.bytes &= ~bytes;
      continue;
    }
    if (IsAtomic(access.mode) && IsAtomic(earlier.mode)) continue;
    const bool plain_store = earlier.mode == Mode::kWrite && !earlier.async_proxy && agent % kAgentsPerWarp < kLanes;
    if (plain_store && access.value && !std::memcmp(access.value, &data_[address], size)) continue;
    // Plain stores overlap in the history only if they wrote one value, so a reader needs to know of just one.
    const auto known_twin = [&](const Record& twin) {
      return !(earlier.bytes & bytes & ~twin.bytes) &&
             FirstUnknown(access, twin.first_agent, twin.agents, twin.time) < 0;
    };
    if (plain_store && !Writes(access.mode) && std::any_of(writes.begin(), writes.end(), known_twin)) continue;
    Race(access, address, earlier, agent);
  }
}

u8* SharedMemory::Touch(const Access& access, u32 address, u32 size) {
  u8* data = At(address, size, access.lanes);
  History& history = histories_[address / 16];
  const u16 bytes = ((1u << size) - 1) << address % 16;
  CheckWrites(access, address, size, bytes);

  // The lanes of a warp share a record, so that a broadcast leaves one and not 32.
  const u32 own = access.agent % kAgentsPerWarp;
  const u32 lane = own < kLanes && int(access.agent / kAgentsPerWarp) < access.warp.block_warps ? own : 0;
  const Record record{access.time, access.pc,   1u << lane,        u16(access.agent - lane),
                      bytes,       access.mode, access.async_proxy};
  if (!Writes(access.mode)) {
    for (Record& earlier : history.reads) {
      if (earlier.first_agent != record.first_agent || earlier.bytes != bytes || earlier.mode != record.mode) continue;
      const Mask others = earlier.time == record.time ? earlier.agents : 0;
      earlier = record;
      earlier.agents |= others;
      return data;
    }
    history.reads.push_back(record);
    return data;
  }
  for (Record& earlier : history.reads) {
    if (!(earlier.bytes & bytes) || (IsAtomic(access.mode) && IsAtomic(earlier.mode))) continue;
    const int agent = FirstUnknown(access, earlier.first_agent, earlier.agents, earlier.time);
    if (agent >= 0) Race(access, address, earlier, agent);
    earlier.bytes &= ~bytes;
  }
  const auto superseded = [](const Record& earlier) { return !earlier.bytes; };
  std::erase_if(history.reads, superseded);
  std::erase_if(history.writes, superseded);
  history.writes.push_back(record);
  return data;
}

// A wavefront serves 128 bytes: the whole warp for accesses of up to 4 bytes, half of it for 8, a quarter for 16.
// Within one, lanes conflict if they address different words of one bank.
int ExcessWavefronts(const u32 (&addresses)[kLanes], Mask lanes, int size) {
  const int shift = std::countr_zero(unsigned(std::max(size, 4))), together = 128 >> shift;
  int excess = 0;
  for (int first = 0; first < kLanes; first += together) {
    u32 seen[kLanes][kLanes];
    u8 depths[kLanes] = {};
    int deepest = 1;
    for (int lane : LanesOf{lanes & Mask(((u64{1} << together) - 1) << first)}) {
      const u32 unit = addresses[lane] >> shift, bank = unit & (together - 1);
      u32* end = seen[bank] + depths[bank];
      if (std::find(seen[bank], end, unit) != end) continue;
      *end = unit;
      deepest = std::max<int>(deepest, ++depths[bank]);
    }
    excess += deepest - 1;
  }
  return excess;
}

}  // namespace simulator
