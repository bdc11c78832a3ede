// cp.async.bulk and cp.reduce.async.bulk, with and without a tensor map.
#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

// As tensor_map.py writes it. Dimensions beyond the rank have extent 1.
struct TensorMap {
  char signature[8];
  u64 address, dims[5], strides[5];  // strides[0] is the size of an element.
  u16 box[5];
  u8 element_strides[5];
  u8 rank, data_type, interleave, swizzle, nan_fill;
};
enum DataType { kUint32 = 2, kInt32, kUint64, kInt64, kFloat16, kFloat32, kFloat64, kBfloat16, kFloat32Ftz };

TensorMap ReadTensorMap(Step& s, Space space, int operand, int lane) {
  const u64 address = s.Address(operand, lane);
  if (address % 64) Fail(1u << lane, "misaligned: a tensor map needs 64 bytes, and this is at 0x%lx", address);
  if (space == Space::kGeneric && Space(address >> kSpaceShift) == Space::kShared)
    Fail(1u << lane, "a tensor map cannot be in shared memory");
  u8 bytes[128];
  for (int i = 0; i < 128; i += 64)
    std::memcpy(bytes + i, Resolve(s, space, address + i, 64, s.ByLane(lane, Mode::kRead)), 64);
  TensorMap map;
  std::memcpy(&map, bytes, sizeof map);
  if (std::memcmp(map.signature, "tensrmap", 8)) Fail(1u << lane, "there is no tensor map at 0x%lx", address);
  return map;
}

// Up to 16 bytes of a copy, of which the first `size` lie inside the tensor.
struct Piece {
  u32 shared;
  u64 global;
  u32 size;
};

std::vector<Piece> BoxPieces(Step& s, const TensorMap& map, int operand, int lane, u32 shared, bool stores) {
  const Mask self = 1u << lane;
  const i64 element = map.strides[0], row_bytes = map.box[0] * element;
  const bool strided = std::any_of(map.element_strides + 1, map.element_strides + 5, [](u8 step) { return step != 1; });
  if (map.interleave || map.nan_fill || strided || map.data_type > kFloat32Ftz ||
      (map.swizzle && row_bytes != map.swizzle)) {
    Fail(self,
         "not modelled: interleave, NaN fill, element strides, tf32 rounding, or a box narrower than its swizzle");
  }
  const int rank = s.operand(operand).count - 1;
  if (rank != map.rank || !s.op.Has(Format("%dd", rank)))
    Fail(self, "%d coordinates for a tensor map of rank %d", rank, map.rank);
  if (shared % 128) Fail(self, "misaligned: a box needs 128 bytes, and this is at shared address %u", shared);
  i64 corner[5] = {}, rows = 1;
  for (int axis = 0; axis < rank; ++axis) {
    corner[axis] = int(s.In(operand, axis + 1)[lane]);
    if (stores && corner[axis] < 0)
      Fail(self, "a store's coordinates cannot be negative, and one is %ld", corner[axis]);
    if (axis) rows *= map.box[axis];
  }
  if (corner[0] * element % 16)
    Fail(self, "misaligned: the box starts %ld bytes into a row, not a multiple of 16", corner[0] * element);
  std::vector<Piece> pieces;
  for (i64 row = 0; row < rows; ++row) {
    u64 global = map.address;
    bool inside = true;
    for (i64 axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
      const u64 index = corner[axis] + rest % map.box[axis];
      inside &= index < map.dims[axis];
      global += index * map.strides[axis];
    }
    for (i64 byte = 0; byte < row_bytes; byte += 16) {
      const i64 column = corner[0] * element + byte;
      const u32 size = inside && column >= 0 ? std::clamp<i64>(map.dims[0] * element - column, 0, 16) : 0;
      pieces.push_back({Swizzle(shared + row * row_bytes + byte, map.swizzle), global + column, size});
    }
  }
  return pieces;
}

std::vector<Piece> LinearPieces(Step& s, int operand, int lane, u32 shared) {
  const u64 global = s.Address(operand, lane);
  const u32 size = s.In(2)[lane];
  if ((global | shared | size) % 16) {
    Fail(1u << lane, "misaligned: global address 0x%lx, shared address %u and size %u must be multiples of 16", global,
         shared, size);
  }
  if (size) s.block.shared.At(shared + size - 16, 16, 1u << lane);
  std::vector<Piece> pieces;
  for (u32 byte = 0; byte < size; byte += 16) pieces.push_back({shared + byte, global + byte, 16});
  return pieces;
}

void Load(Step& s) {
  const bool tensor = s.op.Has("tensor");
  for (int lane : LanesOf{s.active}) {
    const u32 shared = s.Address(0, lane);
    Mbarrier& barrier = FindMbarrier(s, tensor ? 2 : 3, lane);
    const Access write{s.warp, 1u << lane, s.pc, Mode::kWrite, barrier.agent, barrier.phase + 1, true};
    for (const Piece& piece : tensor ? BoxPieces(s, ReadTensorMap(s, Space::kGeneric, 1, lane), 1, lane, shared, false)
                                     : LinearPieces(s, 1, lane, shared)) {
      s.block.shared.Touch(write, piece.shared, 16);
      Parcel& parcel = barrier.loads.emplace_back(Parcel{piece.shared, 16, write.time, s.pc, {}});
      if (piece.size)
        std::memcpy(parcel.bytes, s.block.global.Touch(s.ByLane(lane, Mode::kRead), piece.global, piece.size),
                    piece.size);
    }
  }
  s.block.polls = 0;
  s.outcome = Step::kYield;
}

Type ReducedType(const TensorMap& map) {
  const int bits = 8 * map.strides[0];
  if (map.data_type < kUint32) Fail(0, "a reduction cannot take 8- or 16-bit integers");
  if (map.data_type >= kFloat16) return {map.data_type == kBfloat16 ? Type::kBfloat : Type::kFloat, bits};
  return {map.data_type == kInt32 || map.data_type == kInt64 ? Type::kSigned : Type::kUnsigned, bits};
}

// A store takes effect at once. Whatever could tell, by touching either side before the right wait, is a race.
void Store(Step& s) {
  const bool tensor = s.op.Has("tensor"), reduces = s.op.Has("reduce");
  Knowledge& knowledge = s.warp.knowledge;
  for (int lane : LanesOf{s.active}) {
    const u32 shared = s.Address(1, lane), time = knowledge.Tick();
    const TensorMap map = tensor ? ReadTensorMap(s, Space::kGeneric, 0, lane) : TensorMap{};
    const Type type = tensor && reduces ? ReducedType(map) : s.op.type;
    const Mode mode = !reduces ? Mode::kWrite : type.floating() ? Mode::kAtomicFloatAdd : Mode::kAtomicWrite;
    const Access read{s.warp, 1u << lane, s.pc, Mode::kRead, knowledge.Agent(kBulkRead, lane), time, true};
    const Access write{s.warp, 1u << lane, s.pc, mode, knowledge.Agent(kBulkWrite, lane), time, true};
    for (const Piece& piece : tensor ? BoxPieces(s, map, 0, lane, shared, true) : LinearPieces(s, 0, lane, shared)) {
      if (!piece.size) {
        s.block.shared.At(piece.shared, 16, 1u << lane);
        continue;
      }
      const u8* source = s.block.shared.Touch(read, piece.shared, 16);
      u8* target = s.block.global.Touch(write, piece.global, piece.size);
      if (!reduces) std::memcpy(target, source, piece.size);
      for (u32 byte = 0; reduces && byte < piece.size; byte += type.bytes()) {
        u64 operand = 0;
        std::memcpy(&operand, source + byte, type.bytes());
        ApplyAtomic(s.op, type, !tensor || map.data_type == kFloat32Ftz, target + byte, operand);
      }
    }
    s.warp.threads[lane].bulk_groups.Issue(time, s.pc);
  }
}

void Commit(Step& s) {
  for (int lane : LanesOf{s.active}) s.warp.threads[lane].bulk_groups.Commit();
}

void WaitForGroups(Step& s) {
  const u32 pending = s.Uniform(0);
  const bool reads_only = s.op.Has("read");
  for (int lane : LanesOf{s.active}) {
    const u32 time = s.warp.threads[lane].bulk_groups.Covered(pending);
    s.warp.knowledge.Complete(kBulkRead, lane, time);
    if (!reads_only) s.warp.knowledge.Complete(kBulkWrite, lane, time);
  }
}

void PrefetchTensorMap(Step& s) {
  for (int lane : LanesOf{s.active}) ReadTensorMap(s, s.op.space, 0, lane);
}

#define TENSOR ".tensor.[1-5]d"
#define HINT "(.L2::cache_hint)?"

const InstructionSet kBulkCopies{
    {"cp.async.bulk(" TENSOR ")?.shared::(cta|cluster).global(.tile)?.mbarrier::complete_tx::bytes" HINT, Load},
    {"cp.async.bulk(" TENSOR ")?.global.shared::cta(.tile)?.bulk_group" HINT, Store},
    {"cp.reduce.async.bulk" TENSOR ".global.shared::cta.add(.tile)?.bulk_group" HINT, Store},
    {"cp.reduce.async.bulk.global.shared::cta.bulk_group" HINT ".add.(f32|f64|[us]32|u64|noftz.b?f16)", Store},
    {"cp.async.bulk.commit_group", Commit},
    {"cp.async.bulk.wait_group(.read)?", WaitForGroups},
    {"cp.async.bulk.prefetch(" TENSOR ")?.L2.global(.tile)?" HINT, [](Step&) {}},
    {"prefetch(.param|.const)?.tensormap", PrefetchTensorMap},
};

}  // namespace
}  // namespace simulator
