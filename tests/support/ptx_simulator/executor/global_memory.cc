#include <algorithm>
#include <cstdlib>
#include <utility>

#include "machine.h"

namespace simulator {

GlobalMemory::GlobalMemory(const Region* regions, int count) {
  for (int i = 0; i < count; ++i) {
    // calloc leaves the pages that no access reaches unmapped.
    void* histories = regions[i].writeable ? std::calloc(regions[i].size / 4 + 2, sizeof(History)) : nullptr;
    if (regions[i].writeable && !histories) throw std::bad_alloc();
    arrays_.push_back({regions[i], i, {static_cast<History*>(histories), std::free}});
  }
}

GlobalMemory::Array& GlobalMemory::Find(const Access& access, u64 address, u32 size) {
  const Array* read_only = nullptr;
  for (Array& array : arrays_) {
    const u64 offset = address - array.address;
    if (offset >= array.size || offset + size > array.size) continue;
    if (array.writeable || !Writes(access.mode)) return array;
    read_only = &array;
  }
  if (read_only) {
    Fail(access.lanes, "write to byte %lu of memory[%d], which is read-only", address - read_only->address,
         read_only->index);
  }
  if (arrays_.empty()) Fail(access.lanes, "out of bounds: global address 0x%lx, and the launch has no memory", address);
  const auto distance = [&](const Array& array) {
    return address < array.address ? array.address - address : address + size - array.address - array.size;
  };
  const Array& nearest = *std::min_element(arrays_.begin(), arrays_.end(),
                                           [&](const Array& a, const Array& b) { return distance(a) < distance(b); });
  Fail(access.lanes, "out of bounds: %u bytes at global address 0x%lx, which is byte %ld of the %lu in memory[%d]",
       size, address, i64(address - nearest.address), nearest.size, nearest.index);
}

bool GlobalMemory::Ordered(const Access& access, const Record& earlier) const {
  const Knowledge& knowledge = access.warp.knowledge;
  if (earlier.block == own_->block) return knowledge.Knows(access.lanes, earlier.agent, earlier.time);
  return std::any_of(own_->acquisitions.rbegin(), own_->acquisitions.rend(), [&](const Acquisition& acquisition) {
    const auto found = acquisition.releases.find(earlier.block);
    if (found == acquisition.releases.end() || (*found->second)[earlier.agent] < earlier.time) return false;
    const std::optional<Event> learnt = access.async_proxy ? acquisition.proxy_fence : Event(acquisition);
    return learnt && knowledge.Knows(access.lanes, learnt->agent, learnt->time);
  });
}

u8* GlobalMemory::Touch(const Access& access, u64 address, u32 size) {
  Array& array = Find(access, address, size);
  u8* data = reinterpret_cast<u8*>(address);
  if (!array.writeable) return data;
  const bool writes = Writes(access.mode);
  for (u64 word = address / 4; word * 4 < address + size; ++word) {
    const u64 begin = std::max(address, word * 4), end = std::min(address + size, word * 4 + 4);
    const u8 bytes = ((1 << (end - begin)) - 1) << begin % 4;
    History& history = array.histories[word - array.address / 4];
    // Returns whether `earlier` is unordered with this access, though harmlessly.
    const auto check = [&](const Record& earlier) {
      if (!(earlier.bytes & bytes) || Ordered(access, earlier)) return false;
      if ((IsAtomic(access.mode) && IsAtomic(earlier.mode)) || (!writes && !Writes(earlier.mode))) return true;
      const bool repeats = access.value && earlier.block == own_->block && earlier.mode == Mode::kWrite;
      if (repeats && !std::memcmp(access.value, data, size)) return true;
      Fail(access.lanes, "race on byte %lu of memory[%d]: nothing orders this %s after the %s by block %u, %s at <@%u>",
           begin - array.address, array.index, writes ? "write" : "read", Writes(earlier.mode) ? "write" : "read",
           earlier.block, DescribeAgent(earlier.agent, access.warp.block_warps).c_str(), earlier.pc);
    };
    const bool beside_write = check(history.write), beside_read = check(history.read);
    if (access.noncoherent && history.write.bytes & bytes) {
      Fail(access.lanes, "a non-coherent load may not see this launch's write to byte %lu of memory[%d] at <@%u>",
           begin - array.address, array.index, history.write.pc);
    }
    if (beside_write && access.mode == Mode::kAtomicFloatAdd) ++unordered_additions;
    // There is room for one record of each kind. An unordered one from another block is the likelier to show a race.
    Record& kept = writes ? history.write : history.read;
    if ((writes ? beside_write : beside_read) && kept.block != own_->block) continue;
    const bool extends =
        kept.block == own_->block && kept.agent == access.agent && kept.time == access.time && kept.mode == access.mode;
    kept = {own_->block, access.time, access.pc, u16(access.agent), u8(bytes | (extends ? kept.bytes : 0)),
            access.mode};
  }
  return data;
}

void GlobalMemory::Merge(Releases& into, const Releases& from) {
  for (const auto& [block, clock] : from) {
    std::shared_ptr<const Clock>& known = into[block];
    if (!known || known == clock) {
      known = clock;
      continue;
    }
    auto joined = std::make_shared<Clock>(*known);
    joined->Join(*clock);
    known = joined;
  }
}

void GlobalMemory::Publish(Warp& warp, int lane, u64 address, bool release, bool read_modify_write) {
  if (!read_modify_write) flags_.erase(address);  // A store ends the chain of releases, and an atomic continues it.
  if (!release && !warp.has_fenced_globally) return;
  auto clock = std::make_shared<Clock>();
  warp.knowledge.Release(1u << lane, *clock);
  Releases& flag = flags_[address];
  // What this thread has learnt of other blocks goes with it.
  for (auto each = own_->acquisitions.rbegin(); each != own_->acquisitions.rend(); ++each) {
    if (!warp.knowledge.Knows(1u << lane, each->agent, each->time)) continue;
    for (const auto& known : each->releases) flag.insert(known);
  }
  Merge(flag, {{own_->block, clock}});
}

void GlobalMemory::Observe(Warp& warp, int lane, u64 address, bool acquire) {
  const auto flag = flags_.find(address);
  if (flag == flags_.end()) return;
  const u32 agent = warp.knowledge.Agent(kThread, lane);
  Merge(own_->awaiting_fence[agent], flag->second);
  if (acquire) Fence(warp, 1u << lane);
}

void GlobalMemory::Fence(Warp& warp, Mask lanes) {
  for (int lane : LanesOf{lanes}) {
    auto seen = own_->awaiting_fence.extract(warp.knowledge.Agent(kThread, lane));
    if (!seen) continue;
    if (auto own = seen.mapped().extract(own_->block)) warp.knowledge.Acquire(1u << lane, *own.mapped());
    if (std::exchange(own_->last_acquired[seen.key()], seen.mapped()) == seen.mapped()) continue;
    own_->acquisitions.push_back({{seen.key(), warp.knowledge.now()}, std::move(seen.mapped())});
  }
}

void GlobalMemory::FenceProxy(Warp& warp, Mask lanes) {
  for (Acquisition& acquisition : own_->acquisitions) {
    for (int lane : LanesOf{lanes}) {
      if (acquisition.proxy_fence) break;
      if (!warp.knowledge.Knows(1u << lane, acquisition.agent, acquisition.time)) continue;
      acquisition.proxy_fence = {warp.knowledge.Agent(kThread, lane), warp.knowledge.now()};
    }
  }
}

}  // namespace simulator
