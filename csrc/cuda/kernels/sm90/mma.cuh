// Asynchronous warpgroup GEMMs on wgmma. A result has 64 rows, 16 in each warp.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"
#include "tile/shared_tile.cuh"

// A GEMM operand in shared memory. Its m or n axis starts at `origin`, which is a multiple of 8 rows if it is K-major,
// and of a panel if it is MN-major.
template <Major kMajor, class Tile>
class SharedOperand {
 public:
  static constexpr bool kTransposed = kMajor == Major::kMN;
  static constexpr int kExtentK = kTransposed ? Tile::kRows : Tile::kColumns;

  DEVICE SharedOperand(Tile tile, int origin)
      : start_((kTransposed ? tile.address(0, origin) : tile.base + origin * Tile::kSwizzleBytes) % (1 << 18) / 16) {}

  // The matrix descriptor of the 16 values of k from `k` on. Its addresses and strides are in units of 16 bytes.
  DEVICE uint64 at(int k) const {
    constexpr unsigned kNextPanel = kTransposed ? Tile::kPanelBytes / 16 : 1;
    constexpr unsigned kNextEightRows = 8 * Tile::kSwizzleBytes / 16;
    constexpr unsigned kSwizzle = Tile::kSwizzleBytes == 128 ? 1 : Tile::kSwizzleBytes == 64 ? 2 : 3;
    const unsigned bytes = kTransposed ? k * Tile::kSwizzleBytes : Tile{0}.address(0, k);
    return wgmma_descriptor<kNextEightRows | kSwizzle << 30>(start_ + (bytes / 16 + (kNextPanel << 16)));
  }

 private:
  unsigned start_;
};

template <Major kMajor, class Tile>
DEVICE auto shared_operand(Tile tile, int origin = 0) {
  return SharedOperand<kMajor, Tile>(tile, origin);
}

// An accumulator, rounded to be the A operand of the next GEMM.
template <int kColumns>
struct RegisterOperand {
  static constexpr bool kTransposed = false;
  static constexpr int kExtentK = kColumns;
  unsigned blocks[kColumns / 16][4];

  RegisterOperand() = default;
  DEVICE explicit RegisterOperand(const Fragment<16, kColumns>& fragment) {
    UNROLLED_FOR (int k = 0; k < kColumns / 16; ++k) fragment.pack_block(blocks[k], 0, k);
  }
  DEVICE auto& at(int k) const { return blocks[k / 16]; }

  DEVICE Fragment<16, kColumns> to_fragment() const {
    Fragment<16, kColumns> fragment;
    UNROLLED_FOR (int i = 0; i < kColumns / 2; ++i) {
      fragment.values[0][i] = to_float<Element>(blocks[i / 8][i % 8 / 2] >> i % 2 * 16);
    }
    return fragment;
  }
};

// Applies `fence_operand` to every register of an accumulator or an operand.
template <int kColumns>
DEVICE void fence_operand(Fragment<16, kColumns>& fragment) {
  UNROLLED_FOR (float& value : fragment.values[0]) fence_operand(value);
}
template <int kColumns>
DEVICE void fence_operand(RegisterOperand<kColumns>& a) {
  UNROLLED_FOR (int i = 0; i < kColumns / 4; ++i) fence_operand(a.blocks[i / 4][i % 4]);
}
template <Major kMajor, class Tile>
DEVICE void fence_operand(const SharedOperand<kMajor, Tile>&) {}

enum class Accumulate { kNo, kYes };

// Issues result = a b, or result += a b. Until `gemm_wait`, nothing may read or write the result, or change an operand.
template <Accumulate kAccumulate, int kColumns, class OperandA, class OperandB>
DEVICE void gemm_async(Fragment<16, kColumns>& result, OperandA a, OperandB b) {
  static_assert(OperandA::kExtentK == OperandB::kExtentK);
  if constexpr (kAccumulate == Accumulate::kYes) fence_operand(result);
  fence_operand(a);
  wgmma_fence();
  UNROLLED_FOR (int k = 0; k < OperandB::kExtentK; k += 16) {
    if (kAccumulate == Accumulate::kNo && k == 0) {
      wgmma<false, OperandA::kTransposed, OperandB::kTransposed>(result.values[0], a.at(k), b.at(k));
    } else {
      wgmma<true, OperandA::kTransposed, OperandB::kTransposed>(result.values[0], a.at(k), b.at(k));
    }
  }
  wgmma_commit();
}

// Waits until at most kPending GEMMs are in flight. `results` are the registers that the completed GEMMs used.
template <int kPending, class... Results>
DEVICE void gemm_wait(Results&... results) {
  wgmma_wait<kPending>();
  (fence_operand(results), ...);
}
