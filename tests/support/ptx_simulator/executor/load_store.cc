// Ordinary loads, stores, atomics and fences.
#include <algorithm>

#include "machine.h"
#include "numbers.h"

namespace simulator {
namespace {

Space SpaceOf(Space named, u64 address) {
  // Module-level variables keep their generic address in every space.
  const bool by_address = named == Space::kGeneric || Space(address >> kSpaceShift) == Space::kConstant;
  return by_address && address >> kSpaceShift < u64(Space::kGeneric) ? Space(address >> kSpaceShift) : named;
}

// Calls visit(lane, space, address) in the active lanes, and counts the bank conflicts of those in shared memory.
template <typename F>
void ForEachAddress(Step& s, int operand, F visit) {
  u32 offsets[kLanes];
  Mask shared = 0;
  for (int lane : LanesOf{s.active}) {
    const u64 address = s.Address(operand, lane);
    const Space space = SpaceOf(s.op.space, address);
    if (space == Space::kShared) shared |= 1u << lane, offsets[lane] = address;
    visit(lane, space, address);
  }
  if (shared) s.CountBanks(offsets, shared, s.op.type.bytes() * s.op.vector);
}

u64 Element(const u8* data, int bytes) {
  const auto read = [data](auto value) -> u64 { return std::memcpy(&value, data, sizeof value), value; };
  return bytes == 4 ? read(u32{}) : bytes == 8 ? read(u64{}) : bytes == 2 ? read(u16{}) : *data;
}

void Load(Step& s) {
  const Type type = s.op.type;
  const int bytes = type.bytes(), count = s.op.vector;
  if (s.op.space == Space::kParameter && s.index(1, 0) < 0) {  // The same in every lane.
    const u8* data = Resolve(s, s.op.space, s.Address(1, 0), bytes * count, s.ByLane(*LanesOf{s.active}, Mode::kRead));
    for (int i = 0; i < count; ++i)
      s.Set([value = type.Extend(Element(data + i * bytes, bytes))](int) { return value; }, i);
    return;
  }
  ForEachAddress(s, 1, [&](int lane, Space space, u64 address) {
    Access access = s.ByLane(lane, s.op.strong ? Mode::kAtomicRead : Mode::kRead);
    access.noncoherent = s.op.noncoherent;
    const u8* data = Resolve(s, space, address, bytes * count, access);
    for (int i = 0; i < count; ++i) s.Out(i)[lane] = type.Extend(Element(data + i * bytes, bytes));
    if (s.op.strong && space == Space::kGlobal) s.block.global.Observe(s.warp, lane, address, s.op.acquire);
  });
  if (s.op.strong) s.outcome = Step::kPoll;
}

void Store(Step& s) {
  const int bytes = s.op.type.bytes(), size = bytes * s.op.vector;
  ForEachAddress(s, 0, [&](int lane, Space space, u64 address) {
    u8 value[40];
    for (int i = 0; i < s.op.vector; ++i) std::memcpy(value + i * bytes, &s.In(1, i).lanes[lane], 8);
    Access access = s.ByLane(lane, s.op.strong ? Mode::kAtomicWrite : Mode::kWrite);
    access.value = value;
    u8* target = Resolve(s, space, address, size, access);
    if (s.block.polls && std::memcmp(target, value, size)) s.block.polls = 0;
    std::memcpy(target, value, size);
    if (s.op.strong && space == Space::kGlobal) s.block.global.Publish(s.warp, lane, address, s.op.release, false);
  });
}

// atom, and red, which has no destination.
void Atomic(Step& s) {
  const Type type = s.op.type;
  const int at = s.instruction.writes, bytes = type.bytes();
  const bool swaps = s.op.Has("cas");
  u64 sectors[kLanes], *last_sector = sectors;
  ForEachAddress(s, at, [&](int lane, Space space, u64 address) {
    const Mode mode = type.floating() ? Mode::kAtomicFloatAdd : Mode::kAtomicWrite;
    u8* data = Resolve(s, space, address, bytes * s.op.vector, s.ByLane(lane, mode));
    u64 before[8];
    for (int i = 0; i < s.op.vector; ++i, data += bytes) {
      before[i] = Element(data, bytes);
      // Additions of f32 flush subnormals in global memory, and keep them in shared memory.
      const bool flush = space == Space::kGlobal && type.bits == 32;
      ApplyAtomic(s.op, type, flush, data, s.In(at + 1, i)[lane], swaps ? s.In(at + 2)[lane] : 0);
      if (Element(data, bytes) != before[i]) s.block.polls = 0;
    }
    for (int i = 0; at && i < s.op.vector; ++i) s.Out(i)[lane] = before[i];
    if (space != Space::kGlobal) return;
    if (type.floating()) return void(*last_sector++ = address / 32);
    if (at) s.block.global.Observe(s.warp, lane, address, s.op.acquire);
    s.block.global.Publish(s.warp, lane, address, s.op.release, true);
  });
  std::sort(sectors, last_sector);
  s.block.global.added_bytes += (last_sector - sectors) * bytes * s.op.vector;
  s.block.global.added_sectors += std::unique(sectors, last_sector) - sectors;
  if (at && !type.floating()) s.outcome = Step::kPoll;
}

void ConvertAddress(Step& s) {
  const Space space = s.op.space;
  const u64 window = space == Space::kConstant ? 0 : u64(space) << kSpaceShift;
  const Register& a = s.In(1);
  if (s.op.parts[1] == "to") return s.Set([&](int lane) { return a[lane] - window; });
  s.Set([&](int lane) { return window ? window + u32(a[lane]) : a[lane]; });
}

void FenceGlobally(Step& s) {
  s.warp.has_fenced_globally = true;
  s.block.global.Fence(s.warp, s.active);
}

void FenceProxy(Step& s) {
  if (s.op.space != Space::kGlobal) s.warp.knowledge.FenceProxy(s.active);
  if (s.op.space != Space::kShared) s.block.global.FenceProxy(s.warp, s.active);
}

void Nothing(Step&) {}

#define SPACE "(.global|.shared(::cta)?|.local|.param(::entry)?|.const)"
#define ORDER "(.weak|.volatile|.relaxed|.acquire|.release|.acq_rel|.cta|.gpu|.sys)"
#define HINT "(.L1::(evict_[a-z]+|no_allocate)|.L2::(evict_[a-z]+|cache_hint|64B|128B|256B))"
#define DATA "(.v2|.v4)?.([bus](8|16|32|64)|f32|f64)"

const InstructionSet kLoadStore{
    {"ldu?(" SPACE "|" ORDER "|" HINT "|.nc|.ca|.cg|.cs|.lu|.cv)*" DATA, Load},
    {"st(" SPACE "|" ORDER "|" HINT "|.wb|.cg|.cs|.wt)*" DATA, Store},
    {"(atom|red)(?=\\S*.(add|min|max|and|or|xor|inc|dec|exch|cas).)(" SPACE "|" ORDER "|" HINT
     "|.add|.min|.max|.and|.or|.xor|.inc|.dec|.exch|.cas)*.[bus](32|64)",
     Atomic},
    {"(atom|red)(?=\\S*.add)(" SPACE "|" ORDER "|" HINT "|.add|.noftz|.v2|.v4|.v8)*.(f32|f64|b?f16(x2)?)(.add)?",
     Atomic},
    {"cvta(.to)?" SPACE ".u64", ConvertAddress},
    {"isspacep" SPACE, [](Step& s) { s.Set([&](int i) { return Space(s.In(1)[i] >> kSpaceShift) == s.op.space; }); }},
    {"membar.(gl|sys)|fence(.sc|.acq_rel|.acquire|.release)?.(gpu|sys)", FenceGlobally},
    {"membar.cta|fence(.sc|.acq_rel|.acquire|.release)?.cta", Nothing},
    {"fence.proxy.async(.shared::cta|.global)?", FenceProxy},
    {"fence.mbarrier_init.release.cluster", Nothing},
    {"prefetchu?(.global|.local)?.L[12](::evict_[a-z]+)?", Nothing},
    {"createpolicy.fractional(.L2::evict_[a-z]+)+.b64", [](Step& s) { s.Set([](int) { return 0; }); }},
};

}  // namespace

u8* Resolve(Step& s, Space space, u64 address, u32 size, const Access& access) {
  space = SpaceOf(space, address);
  if (space == Space::kShared) return s.block.shared.Touch(access, address, size);
  if (address & (size - 1)) Fail(access.lanes, "misaligned: %u bytes at address 0x%lx", size, address);
  if (space == Space::kGlobal || space == Space::kGeneric) return s.block.global.Touch(access, address, size);
  const Request& request = s.block.request;
  const auto within = [&](const char* name, u8* data, u64 bytes) {
    const u64 offset = address & ((u64{1} << kSpaceShift) - 1);
    if (offset + size > bytes)
      Fail(access.lanes, "out of bounds: %u bytes at byte %lu of the %lu of %s", size, offset, bytes, name);
    if (Writes(access.mode) && space != Space::kLocal) Fail(access.lanes, "write to %s, which is read-only", name);
    return data + offset;
  };
  if (space == Space::kParameter) return within("the parameter space", request.parameters, request.parameter_bytes);
  if (space == Space::kConstant) return within("module-level data", request.tables, request.table_bytes);
  return within("local memory", s.warp.threads[*LanesOf{access.lanes}].local.data(), request.local_bytes);
}

void ApplyAtomic(const Opcode& op, Type type, bool flush, u8* target, u64 operand, u64 replacement) {
  const u64 old = Element(target, type.bytes());
  u64 result = 0;
  if (type.floating() && type.bits == 32) {
    const auto flushed = [&](u32 bits) { return flush ? FlushSubnormal(bits) : bits; };
    result = flushed(FloatBits(AsFloat(flushed(old)) + AsFloat(flushed(operand))));
  } else if (type.floating()) {
    for (int shift = 0; shift < 16 * type.count; shift += 16) {
      result |= Encode(type, Decode(type, old >> shift) + Decode(type, operand >> shift)) << shift;
    }
  } else {
    const u64 a = type.Extend(old), b = type.Extend(operand);
    const bool less = type.kind == Type::kSigned ? i64(a) < i64(b) : a < b;
    const std::pair<const char*, u64> results[] = {{"add", a + b},
                                                   {"min", less ? a : b},
                                                   {"max", less ? b : a},
                                                   {"and", a & b},
                                                   {"or", a | b},
                                                   {"xor", a ^ b},
                                                   {"exch", b},
                                                   {"inc", less ? a + 1 : 0},
                                                   {"dec", !a || a > b ? b : a - 1},
                                                   {"cas", a == b ? replacement : a}};
    result = std::find_if(results, std::end(results), [&](const auto& each) { return op.Has(each.first); })->second;
  }
  std::memcpy(target, &result, type.bytes());
}

}  // namespace simulator
