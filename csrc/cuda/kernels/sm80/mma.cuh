// Warp-level GEMMs on mma.sync: m16n8k16 for 16-bit elements, and m16n8k8 in TF32 for float32.
//
// The TF32 instruction expects k = t and t + 4 in lane t, whereas an accumulator holds columns 2t and 2t + 1. The order
// of k does not matter to the sum, so when the A operand was an accumulator, both operands permute k to the
// accumulator's order instead of shuffling.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"
#include "tile/shared_tile.cuh"

enum class MmaOperand { kA, kB };

// A GEMM operand in shared memory, already rounded unless it is to be split. Its m or n axis is read 16 at a time,
// starting at `origin`.
template <MmaOperand kOperand, Major kMajor, class Tile>
class SharedOperand {
  static constexpr bool kIsA = kOperand == MmaOperand::kA, kTransposed = kMajor == Major::kMN;

 public:
  static constexpr int kExtentK = kTransposed ? Tile::kRows : Tile::kColumns;

  DEVICE SharedOperand(Tile tile, int origin) {
    const int lane = lane_index();
    if constexpr (kTf32 && kTransposed) {
      // ldmatrix cannot transpose 32-bit elements, so these are scalar loads. An A operand has the column order that
      // `store_operand` gave it.
      const int g = lane_row(), column = origin + (kIsA ? g / 2 + g % 2 * 4 : g);
      UNROLLED_FOR (int i = 0; i < 2; ++i) address_[i] = tile.address(lane_column() + i, column);
    } else {
      // Lanes 8i to 8i + 7 address the rows of ldmatrix's matrix i.
      const int matrix = lane / 8, mn = origin + 8 * mn_half(matrix), k = kMmaK / 2 * k_half(matrix);
      address_[0] = kTransposed ? tile.address(k + lane % 8, mn) : tile.address(mn + lane % 8, k);
    }
  }

  // Loads a 16 x kMmaK block: the A operand of one instruction, or the B operands of two.
  DEVICE void load(unsigned (&block)[4], int mn, int k) const {
    if constexpr (!kTransposed) {
      ldmatrix<false>(block, Tile::advance(address_[0], mn, k));
    } else if constexpr (!kTf32) {
      ldmatrix<true>(block, Tile::advance(address_[0], k, mn));
    } else {
      UNROLLED_FOR (int i = 0; i < 4; ++i) {
        block[i] = load_shared(Tile::advance(address_[k_half(i)], k, mn + 8 * mn_half(i)));
      }
    }
  }

 private:
  // Which half of the block, along m or n and along k, register i holds.
  static DEVICE constexpr int mn_half(int i) { return kIsA ? i % 2 : i / 2; }
  static DEVICE constexpr int k_half(int i) { return kIsA ? i / 2 : i % 2; }

  unsigned address_[2];
};

template <Major kMajor, class Tile>
DEVICE auto operand_a(Tile tile, int origin) {
  return SharedOperand<MmaOperand::kA, kMajor, Tile>(tile, origin);
}

template <Major kMajor, class Tile>
DEVICE auto operand_b(Tile tile, int origin) {
  return SharedOperand<MmaOperand::kB, kMajor, Tile>(tile, origin);
}

// An accumulator in registers, used as the A operand of the next GEMM, as P is in P V.
template <class Frag>
struct RegisterOperand {
  static constexpr int kExtentK = 4 * Frag::kThreadColumns;
  const Frag& fragment;

  DEVICE void load(unsigned (&block)[4], int mn, int k) const { fragment.to_operand_a(block, mn, k); }
};

// `mma_sync` in split TF32, which is also known as 3xTF32. The product of the two low parts is of the size of float32's
// rounding, and is left out. The compiler splits each operand once, however many products it takes part in.
//
// Tensor cores truncate each term to the precision of the largest, so a long sum in them drifts towards zero (Ootomo
// and Yokota, 2022). Therefore they add only these terms, the small ones first, and the long sum is kept outside.
DEVICE void split_mma_sync(float* c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  unsigned a_high[4], a_low[4], b_high[2], b_low[2];
  UNROLLED_FOR (int i = 0; i < 4; ++i) split_tf32(a[i], a_high[i], a_low[i]);
  split_tf32(b0, b_high[0], b_low[0]);
  split_tf32(b1, b_high[1], b_low[1]);

  float sums[4] = {};
  mma_sync(sums, a_low, b_high[0], b_high[1]);
  mma_sync(sums, a_high, b_low[0], b_low[1]);
  mma_sync(sums, a_high, b_high[0], b_high[1]);
  UNROLLED_FOR (int i = 0; i < 4; ++i) c[i] = __fadd_rn(c[i], sums[i]);
}

// accumulator += a b
template <int kRows, int kColumns, int kPitch, class OperandA, class OperandB>
DEVICE void gemm(Fragment<kRows, kColumns, kPitch>& accumulator, const OperandA& a, const OperandB& b) {
  static_assert(OperandA::kExtentK == OperandB::kExtentK);
  constexpr auto multiply_add = Options::kSplitTf32 ? split_mma_sync : mma_sync;
  UNROLLED_FOR (int k = 0; k < OperandA::kExtentK; k += kMmaK) {
    unsigned a_blocks[kRows / 16][4];
    UNROLLED_FOR (int m = 0; m < kRows / 16; ++m) a.load(a_blocks[m], 16 * m, k);
    UNROLLED_FOR (int n = 0; n < kColumns / 16; ++n) {
      unsigned b_block[4];
      b.load(b_block, kPitch * n, k);
      UNROLLED_FOR (int m = 0; m < kRows / 16; ++m) {
        multiply_add(&accumulator.values[m][8 * n], a_blocks[m], b_block[0], b_block[1]);
        multiply_add(&accumulator.values[m][8 * n + 4], a_blocks[m], b_block[2], b_block[3]);
      }
    }
  }
}

// Stores a fragment to shared memory, for use as an A operand. In float32, each group of eight columns is stored with
// its even columns first.
template <class Tile, class Frag>
DEVICE void store_operand(Tile tile, const Frag& fragment, int first_row, int first_column) {
  const unsigned first = tile.address(first_row + lane_row(), first_column + lane_column() / (kTf32 ? 2 : 1));
  Frag::for_each([&](int r, int c) {
    const unsigned pair = Tile::advance(first, Frag::row_offset(r), Frag::column_offset(c - c % 2));
    if constexpr (kTf32) {
      store_shared(Tile::advance(pair, 0, c % 2 * 4), round_to_tf32(__float_as_uint(fragment.at(r, c))));
    } else if (c % 2 == 0) {
      store_shared(pair, pack_pair<Element>(fragment.at(r, c), fragment.at(r, c + 1)));
    }
  });
}

// A warp's part of a kRows x kColumns GEMM result. Warps::kRows warps divide the rows, and Warps::kColumns warps
// interleave the columns, 16 at a time. If the result is small, the remaining warps are not `active`.
template <int kRows, int kColumns, class Warps>
struct WarpTile {
  static constexpr int kWarpRows = kRows / Warps::kRows, kWarps = Warps::kRows * Warps::kColumns;
  using Accumulator = Fragment<kWarpRows, kColumns / Warps::kColumns, 16 * Warps::kColumns>;

  const bool active;
  const int row, column;

  DEVICE explicit WarpTile(unsigned warp)
      : active(kWarps * 32 == Tiles::kThreads || warp < kWarps),
        row(warp % Warps::kRows * kWarpRows),
        column(warp / Warps::kRows % Warps::kColumns * 16) {}
};
