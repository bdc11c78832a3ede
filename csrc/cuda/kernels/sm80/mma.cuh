// Warp-level matrix products on mma.sync: m16n8k16 for 16-bit elements, and m16n8k8 in TF32 for float32.
//
// A TF32 instruction wants k = t and t + 4 in lane t, where an accumulator holds columns 2t and 2t + 1. A sum does not
// care for its order, so wherever the left operand was an accumulator, both operands take k in the accumulator's order.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"
#include "tile/shared_tile.cuh"

enum class Side { kLeft, kRight };

// A product's operand in shared memory, already rounded. Its m or n axis is read 16 at a time, from `origin` on.
template <Side kSide, SumOver kSumOver, class Tile>
class SharedOperand {
  static constexpr bool kLeft = kSide == Side::kLeft, kTransposed = kSumOver == SumOver::kRows;

 public:
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  DEVICE SharedOperand(Tile tile, int origin) {
    const int lane = lane_index();
    if constexpr (kTf32 && kTransposed) {
      // ldmatrix cannot transpose 32-bit elements. A left operand was written by `store_operand`.
      const int g = lane_row(), column = origin + (kLeft ? g / 2 + g % 2 * 4 : g);
      UNROLLED_FOR (int i = 0; i < 2; ++i) address_[i] = tile.address(lane_column() + i, column);
    } else {
      // Each eight lanes address one of ldmatrix's four matrices.
      const int matrix = lane / 8, outer = origin + 8 * outer_half(matrix), depth = kDepthStep / 2 * depth_half(matrix);
      address_[0] = kTransposed ? tile.address(depth + lane % 8, outer) : tile.address(outer + lane % 8, depth);
    }
  }

  // 16 x kDepthStep elements: one left operand, or two right ones.
  DEVICE void load(unsigned (&block)[4], int outer, int depth) const {
    if constexpr (!kTransposed) {
      load_matrices<false>(block, Tile::step(address_[0], outer, depth));
    } else if constexpr (!kTf32) {
      load_matrices<true>(block, Tile::step(address_[0], depth, outer));
    } else {
      UNROLLED_FOR (int i = 0; i < 4; ++i) {
        block[i] = load_shared(Tile::step(address_[depth_half(i)], depth, outer + 8 * outer_half(i)));
      }
    }
  }

 private:
  // Which quarter of the block register i holds.
  static DEVICE constexpr int outer_half(int i) { return kLeft ? i % 2 : i / 2; }
  static DEVICE constexpr int depth_half(int i) { return kLeft ? i / 2 : i % 2; }

  unsigned address_[2];
};

template <SumOver kSumOver, class Tile>
DEVICE auto left(Tile tile, int origin) {
  return SharedOperand<Side::kLeft, kSumOver, Tile>(tile, origin);
}

template <SumOver kSumOver, class Tile>
DEVICE auto right(Tile tile, int origin) {
  return SharedOperand<Side::kRight, kSumOver, Tile>(tile, origin);
}

// The forward pass's weights, as the left operand of the next product.
template <class F>
struct RegisterOperand {
  static constexpr int kDepth = 4 * F::kThreadColumns;
  const F& fragment;

  DEVICE void load(unsigned (&block)[4], int outer, int depth) const { fragment.left_operand(block, outer, depth); }
};

// sum += a b
template <int kRows, int kColumns, int kPitch, class Left, class Right>
DEVICE void multiply_add(Fragment<kRows, kColumns, kPitch>& sum, const Left& a, const Right& b) {
  static_assert(Left::kDepth == Right::kDepth);
  UNROLLED_FOR (int k = 0; k < Left::kDepth; k += kDepthStep) {
    unsigned a_blocks[kRows / 16][4];
    UNROLLED_FOR (int m = 0; m < kRows / 16; ++m) a.load(a_blocks[m], 16 * m, k);
    UNROLLED_FOR (int n = 0; n < kColumns / 16; ++n) {
      unsigned b_block[4];
      b.load(b_block, kPitch * n, k);
      UNROLLED_FOR (int m = 0; m < kRows / 16; ++m) {
        mma(&sum.values[m][8 * n], a_blocks[m], b_block[0], b_block[1]);
        mma(&sum.values[m][8 * n + 4], a_blocks[m], b_block[2], b_block[3]);
      }
    }
  }
}

// Writes a fragment to shared memory, to be a left operand. In float32, each eight columns go even ones first.
template <class Tile, class F>
DEVICE void store_operand(Tile tile, const F& fragment, int first_row, int first_column) {
  const unsigned first = tile.address(first_row + lane_row(), first_column + lane_column() / (kTf32 ? 2 : 1));
  F::for_each([&](int r, int c) {
    const unsigned pair = Tile::step(first, F::row_step(r), F::column_step(c - c % 2));
    if constexpr (kTf32) {
      store_shared(Tile::step(pair, 0, c % 2 * 4), round_to_tf32(__float_as_uint(fragment.at(r, c))));
    } else if (c % 2 == 0) {
      store_shared(pair, pack<Element>(fragment.at(r, c), fragment.at(r, c + 1)));
    }
  });
}

// A warp's part of a kRows x kColumns result. There are Warps::kDown warps along the rows, and Warps::kAcross along
// the columns, which they interleave 16 at a time. Small results leave some warps out.
template <int kRows, int kColumns, class Warps>
struct WarpTile {
  static constexpr int kWarpRows = kRows / Warps::kDown, kWarps = Warps::kDown * Warps::kAcross;
  using Values = Fragment<kWarpRows, kColumns / Warps::kAcross, 16 * Warps::kAcross>;

  const bool active;
  const int row, column;

  DEVICE explicit WarpTile(unsigned warp)
      : active(kWarps * 32 == Tiles::kThreads || warp < kWarps),
        row(warp % Warps::kDown * kWarpRows),
        column(warp / Warps::kDown % Warps::kAcross * 16) {}
};
