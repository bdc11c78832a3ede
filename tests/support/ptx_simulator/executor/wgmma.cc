// wgmma. The four warps issue it as one, and it is computed at once. Until the wait that covers it, any use of its
// result and any write to its operands is an error, so no kernel can tell that it was early.
#include <algorithm>

#include "fragments.h"

namespace simulator {
namespace {

struct Descriptor {
  u32 start, leading, stride, swizzle;  // In bytes.

  explicit Descriptor(u64 bits) {
    constexpr u32 kSwizzles[] = {0, 128, 64, 32};
    start = (bits & 0x3fff) << 4;
    leading = (bits >> 16 & 0x3fff) << 4;
    stride = (bits >> 32 & 0x3fff) << 4;
    swizzle = kSwizzles[bits >> 62];
    const u64 ignored = swizzle ? 0 : u64{7} << 49;  // The base offset has no meaning without a swizzle.
    if (bits & ~(0xc000'3fff'3fff'3fff | ignored))
      Fail(0, "the descriptor 0x%016lx sets reserved bits or a base offset, which is not modelled", bits);
  }

  // The 16 bytes of row `mn` that come `chunk`-th along k.
  u32 KMajor(u32 mn, u32 chunk) const {
    if (!swizzle) return start + mn / 8 * stride + mn % 8 * 16 + chunk * leading;
    return Swizzle(start + mn / 8 * stride + mn % 8 * swizzle + chunk * 16, swizzle);
  }
  // The eight 16-bit elements from `mn` on, at one k.
  u32 MnMajor(u32 mn, u32 k) const {
    if (!swizzle) return start + mn / 8 * stride + k % 8 * 16 + k / 8 * leading;
    return Swizzle(start + 2 * mn / swizzle * leading + 2 * mn % swizzle + k / 8 * stride + k % 8 * swizzle, swizzle);
  }
};

// An operand that all 128 threads must agree on.
u64 Agreed(const Step& s, const Warp* warps, int operand, u64 significant) {
  const u64 value = s.Read(warps[0], operand)[0];
  for (int w = 0; w < 4; ++w) {
    u64 difference = 0;
    for (u64 lane : s.Read(warps[w], operand).lanes) difference |= lane ^ value;
    if (difference & significant) Fail(0, "operand %d differs between the threads of the warpgroup", operand + 1);
  }
  return value & significant;
}

// Reads rows `first` to `first + count` of an operand, on behalf of each of `readers`, and calls put(mn, k, value).
template <typename F>
void ReadOperand(Step& s, const Warp* readers, int reader_count, u32 time, Descriptor descriptor, bool mn_major,
                 int first, int count, F put) {
  const Type type = s.op.type;
  const u32 agent = s.warp.index / 4 * 4 * kAgentsPerWarp + kTensorCores;
  float values[8];
  const auto read = [&](u32 address) {
    u32 words[4];
    for (int w = 0; w < reader_count; ++w) {
      std::memcpy(words,
                  s.block.shared.Touch({readers[w], kAllLanes, s.pc, Mode::kRead, agent, time, true}, address, 16), 16);
    }
    Unpack(type, words, 4, values);
  };
  const int per_chunk = 128 / type.bits;
  for (int mn = 0; mn < count; mn += mn_major ? 8 : 1) {
    for (int k = 0; k < s.op.k; k += mn_major ? 1 : per_chunk) {
      read(mn_major ? descriptor.MnMajor(first + mn, k) : descriptor.KMajor(first + mn, k / per_chunk));
      for (int i = 0; i < per_chunk; ++i) mn_major ? put(mn + i, k, values[i]) : put(mn, k + i, values[i]);
    }
  }
}

u32 Digest(const Register& value) {
  u32 digest = 1;
  for (u64 lane : value.lanes) digest = digest * 0x01000193 + u32(lane);
  return digest;
}

void ClaimRegisters(Step& s, Warp& warp, int operand, bool read, u32 time) {
  if (!warp.wgmma_fences) Fail(0, "missing wgmma.fence before the first wgmma");
  for (int i = 0; i < s.operand(operand).count; ++i) {
    if (s.index(operand, i) < 0) continue;
    RegisterState& state = warp.register_states[s.index(operand, i)];
    if (read && state.written_at > warp.wgmma_fences) {
      Fail(0, "missing wgmma.fence between this wgmma and the write to its register at <@%u>", state.writer_pc);
    }
    // Only an accumulator may pass from one wgmma in flight to the next, and only between equal shapes.
    const bool chained = operand == 0 && s.block.program.instructions[state.wgmma_pc].opcode->n == s.op.n;
    if (read && state.result_of > warp.wgmma_complete && !chained) {
      Fail(0, "uses a result of the wgmma at <@%u>, which is in flight", state.wgmma_pc);
    }
    state.held_by = time;
    state.wgmma_pc = s.pc;
    if (operand == 1) state.digest = Digest(warp.registers[s.index(operand, i)]);
    if (operand == 0) state.result_of = time, state.written_at = 0;
  }
}

// Operands: d, a, b, scale-d, scale-a, scale-b, and for 16-bit types transpose-a (if a is a descriptor) and
// transpose-b.
void MultiplyTogether(Step& s) {
  Warp* warps = &s.block.warps[s.warp.index / 4 * 4];
  const int n = s.op.n;
  const bool a_in_registers = s.operand(1).count > 1, narrow = s.op.type.bits == 16;
  if (n % 8 || n > 256 || s.operand(0).count != n / 2)
    Fail(0, "N must be a multiple of 8 to 256, with N / 2 accumulators");
  if (s.instruction.operand_count != (narrow ? 8 - a_in_registers : 6)) Fail(0, "wrong number of operands");
  const bool accumulate = Agreed(s, warps, 3, 1) != s.operand(3).negated;
  const float sign = int(s.In(4)[0]) * int(s.In(5)[0]);
  const bool a_mn_major = narrow && !a_in_registers && s.In(6)[0];
  const bool b_mn_major = narrow && s.In(7 - a_in_registers)[0];

  std::vector<Warpgroup::Issue>& issues = s.block.warpgroups[s.warp.index / 4].issues;
  Warpgroup::Issue& issue = issues.emplace_back();
  const u32 time = issues.size();
  float b[16][256];
  ReadOperand(s, warps, 4, time, Descriptor(Agreed(s, warps, 2, ~u64{0})), b_mn_major, 0, n,
              [&](int column, int k, float value) { b[k][column] = sign * value; });
  for (int w = 0; w < 4; ++w) {
    Warp& warp = warps[w];
    issue.warp_times[w] = warp.knowledge.Tick();
    warp.wgmma_groups.Issue(time, s.pc);
    float a[16][16];
    if (a_in_registers) {
      ClaimRegisters(s, warp, 1, true, time);
      UnpackA(s, warp, 1, s.op.type, a);
    } else {  // Each warp reads its own 16 rows.
      ReadOperand(s, &warp, 1, time, Descriptor(Agreed(s, warps, 1, ~u64{0})), a_mn_major, 16 * w, 16,
                  [&](int row, int k, float value) { a[row][k] = value; });
    }
    ClaimRegisters(s, warp, 0, accumulate, time);
    for (int tile = 0; tile < n / 8; ++tile) {
      Register* d[4];
      for (int i = 0; i < 4; ++i) {
        if (s.index(0, 4 * tile + i) < 0) Fail(0, "an accumulator is not a register");
        d[i] = &warp.registers[s.index(0, 4 * tile + i)];
        if (!accumulate) d[i]->Fill(0);
      }
      MultiplyTile(a, &b[0][8 * tile], 256, s.op.k, {d[0], d[1], d[2], d[3]}, d, s.block.request.truncates_sums);
    }
  }
}

// The warp learns that the product has read its operands, and so that all four warps got as far as issuing it.
void WaitForGroups(Step& s) {
  if (!s.GatherWarp()) return;
  Warp& warp = s.warp;
  const u32 time = warp.wgmma_groups.Covered(s.Uniform(0)), first = warp.index / 4 * 4;
  if (time <= warp.wgmma_complete) return;
  warp.wgmma_complete = time;
  warp.knowledge.LearnTogether(first * kAgentsPerWarp + kTensorCores, time);
  const Warpgroup::Issue& issue = s.block.warpgroups[first / 4].issues[time - 1];
  for (int w = 0; w < 4; ++w)
    warp.knowledge.LearnTogether((first + w) * kAgentsPerWarp + kWholeWarp, issue.warp_times[w]);
}

const InstructionSet kWgmma{
    {"wgmma.mma_async.sync.aligned.m64n[0-9]+(k16.f32.(f16.f16|bf16.bf16)|k8.f32.tf32.tf32)",
     [](Step& s) { s.GatherWarpgroup(MultiplyTogether); }},
    {"wgmma.fence.sync.aligned", [](Step& s) { s.warp.wgmma_fences += s.GatherWarp(); }},
    {"wgmma.commit_group.sync.aligned",
     [](Step& s) {
       if (s.GatherWarp()) s.warp.wgmma_groups.Commit();
     }},
    {"wgmma.wait_group.sync.aligned", WaitForGroups},
};

}  // namespace

// Runs after every instruction of a kernel that has wgmma. Compilers copy accumulators with mov, in flight or not, and
// ptxas removes the copies; so a mov hands its source's state on and is not a use.
void TrackWgmmaRegisters(Step& s) {
  if (s.op.is_wgmma) return;
  Warp& warp = s.warp;
  const bool in_flight = warp.wgmma_groups.last_issue > warp.wgmma_complete;
  RegisterState result{.written_at = s.op.is_move ? 0 : warp.wgmma_fences + 1, .writer_pc = s.pc};
  for (int i = s.instruction.writes; (in_flight || s.op.is_move) && i < s.instruction.operand_count; ++i) {
    for (int j = 0; j < s.operand(i).count; ++j) {
      if (s.index(i, j) < 0) continue;
      const RegisterState& source = warp.register_states[s.index(i, j)];
      if (!s.op.is_move) {
        if (source.result_of <= warp.wgmma_complete) continue;
        Fail(0, "uses a result of the wgmma at <@%u>, which is in flight", source.wgmma_pc);
      }
      if (source.result_of > result.result_of) result.result_of = source.result_of, result.wgmma_pc = source.wgmma_pc;
      if (source.written_at > result.written_at)
        result.written_at = source.written_at, result.writer_pc = source.writer_pc;
    }
  }
  for (int j = 0; s.instruction.writes && j < s.operand(0).count; ++j) {
    RegisterState& state = warp.register_states[s.index(0, j)];
    if (state.held_by > warp.wgmma_complete && result.result_of <= warp.wgmma_complete) {
      if (s.op.is_move && state.digest == Digest(s.Out(j))) continue;  // A copy of itself.
      Fail(0, "overwrites a register of the wgmma at <@%u>, which is in flight", state.wgmma_pc);
    }
    state = result;
  }
}

}  // namespace simulator
