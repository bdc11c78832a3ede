// mma.sync, and the instructions that move its 8 x 8 matrices.
#include "fragments.h"

namespace simulator {
namespace {

void Multiply(Step& s) {
  if (!s.GatherWarp()) return;
  const Type type = s.op.types[1];
  const int per_register = 128 / type.bits;  // Values of k.
  float a[16][16], b[16][8];
  if (s.operand(1).count != 2 * s.op.k / per_register) Fail(0, "A has the wrong number of registers");
  UnpackA(s, s.warp, 1, type, a);
  for (int j = 0; j < s.op.k / per_register; ++j) {  // Four neighbouring lanes hold 16 bytes of a column.
    float values[64];
    Unpack(type, s.In(2, j).lanes, kLanes, values);
    for (int k = 0; k < per_register; ++k) {
      for (int n = 0; n < 8; ++n) b[j * per_register + k][n] = values[n * per_register + k];
    }
  }
  Register d[4];  // The destination may name the registers of C in another order.
  MultiplyTile(a, b[0], 8, s.op.k, {&s.In(3, 0), &s.In(3, 1), &s.In(3, 2), &s.In(3, 3)}, {d, d + 1, d + 2, d + 3},
               s.block.request.truncates_sums);
  for (int i = 0; i < 4; ++i) s.Out(i) = d[i];
}

// In a register, lane 4g + t holds elements 2t and 2t + 1 of row g. So its lanes, in order, are the matrix.
struct Matrix {
  u16 rows[8][8];

  static Matrix From(const Register& source) {
    u32 words[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = source[lane];
    return std::bit_cast<Matrix>(words);
  }
  void To(Register& target) const {
    u32 words[kLanes];
    std::memcpy(words, rows, sizeof words);
    for (int lane = 0; lane < kLanes; ++lane) target[lane] = words[lane];
  }
  Matrix Transposed() const {
    Matrix result;
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < 8; ++j) result.rows[i][j] = rows[j][i];
    }
    return result;
  }
};

// Lanes 8j to 8j + 7 give the addresses of the rows of matrix j.
void RowAddresses(Step& s, int operand, int matrices, u32 (&addresses)[kLanes]) {
  if (!s.op.Has(matrices == 4 ? "x4" : matrices == 2 ? "x2" : "x1")) Fail(0, "wrong number of registers");
  for (int lane = 0; lane < 8 * matrices; ++lane) {
    s.block.shared.At(addresses[lane] = s.SharedAddress(operand, lane), 16, 1u << lane);
  }
  s.CountBanks(addresses, kAllLanes >> (kLanes - 8 * matrices), 16);
}

void LoadMatrices(Step& s) {
  if (!s.GatherWarp()) return;
  const int count = s.operand(0).count;
  const bool transposed = s.op.Has("trans");
  u32 addresses[kLanes];
  RowAddresses(s, 1, count, addresses);
  const Access access{s.warp, kAllLanes, s.pc, Mode::kRead, s.warp.knowledge.whole_warp(), s.warp.knowledge.now()};
  for (int j = 0; j < count; ++j) {
    Matrix matrix;
    for (int i = 0; i < 8; ++i) std::memcpy(matrix.rows[i], s.block.shared.Touch(access, addresses[8 * j + i], 16), 16);
    (transposed ? matrix.Transposed() : matrix).To(s.Out(j));
  }
}

// A row counts as stored by the lane that holds its end, so the warp must synchronise before others read it.
void StoreMatrices(Step& s) {
  if (!s.GatherWarp()) return;
  const int count = s.operand(1).count;
  const bool transposed = s.op.Has("trans");
  u32 addresses[kLanes];
  RowAddresses(s, 0, count, addresses);
  for (int j = 0; j < count; ++j) {
    Matrix matrix = Matrix::From(s.In(1, j));
    if (transposed) matrix = matrix.Transposed();
    for (int i = 0; i < 8; ++i) {
      Access access = s.ByLane(transposed ? 28 + i / 2 : 4 * i + 3, Mode::kWrite);
      access.value = reinterpret_cast<const u8*>(matrix.rows[i]);
      std::memcpy(s.block.shared.Touch(access, addresses[8 * j + i], 16), matrix.rows[i], 16);
    }
  }
}

#define MATRICES "matrix.sync.aligned(.m8n8|.x[124]|.trans)+(.shared(::cta)?)?.b16"

const InstructionSet kMatrices{
    {"mma.sync.aligned.m16n8k(8|16).row.col.f32.(f16.f16|bf16.bf16).f32", Multiply},
    {"mma.sync.aligned.m16n8k[48].row.col.f32.tf32.tf32.f32", Multiply},
    {"ld" MATRICES, LoadMatrices},
    {"st" MATRICES, StoreMatrices},
    {"movmatrix.sync.aligned.m8n8.trans.b16",
     [](Step& s) {
       if (s.GatherWarp()) Matrix::From(s.In(1)).Transposed().To(s.Out());
     }},
};

}  // namespace
}  // namespace simulator
