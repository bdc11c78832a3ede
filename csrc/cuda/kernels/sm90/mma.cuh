// Warpgroup matrix products on wgmma: 64 rows, 16 to a warp, running behind the instructions that follow.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"
#include "tile/shared_tile.cuh"

// An operand in shared memory. Its other axis, m or n, begins at `origin`: a multiple of 8 rows, or of a panel.
template <SumOver kSumOver, class Tile>
class SharedOperand {
 public:
  static constexpr bool kTransposed = kSumOver == SumOver::kRows;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  DEVICE SharedOperand(Tile tile, int origin)
      : start_((kTransposed ? tile.address(0, origin) : tile.base + origin * Tile::kSpan) % (1 << 18) / 16) {}

  // The descriptor of the 16 steps of k from `depth` on. It counts in units of 16 bytes.
  DEVICE uint64 at(int depth) const {
    constexpr unsigned kNextPanel = kTransposed ? Tile::kPanelBytes / 16 : 1, kNextEightRows = 8 * Tile::kSpan / 16;
    constexpr unsigned kSwizzle = Tile::kSpan == 128 ? 1 : Tile::kSpan == 64 ? 2 : 3;
    const unsigned bytes = kTransposed ? depth * Tile::kSpan : Tile{0}.address(0, depth);
    return wgmma_descriptor<kNextEightRows | kSwizzle << 30>(start_ + (bytes / 16 + (kNextPanel << 16)));
  }

 private:
  unsigned start_;
};

template <SumOver kSumOver, class Tile>
DEVICE auto operand(Tile tile, int origin = 0) {
  return SharedOperand<kSumOver, Tile>(tile, origin);
}

// An accumulator, rounded to be the left operand of the next product.
template <int kColumns>
struct RegisterOperand {
  static constexpr bool kTransposed = false;
  static constexpr int kDepth = kColumns;
  unsigned blocks[kColumns / 16][4];

  DEVICE explicit RegisterOperand(const Fragment<16, kColumns>& fragment) {
    UNROLLED_FOR (int k = 0; k < kColumns / 16; ++k) fragment.pack_block(blocks[k], 0, k);
  }
  DEVICE auto& at(int depth) const { return blocks[depth / 16]; }

  DEVICE Fragment<16, kColumns> unpacked() const {
    Fragment<16, kColumns> fragment;
    UNROLLED_FOR (int i = 0; i < kColumns / 2; ++i) {
      fragment.values[0][i] = to_float<Element>(blocks[i / 8][i % 8 / 2] >> i % 2 * 16);
    }
    return fragment;
  }
};

// Pins all of an operand's or a result's registers.
template <int kColumns>
DEVICE void pin(Fragment<16, kColumns>& fragment) {
  UNROLLED_FOR (float& value : fragment.values[0]) pin(value);
}
template <int kColumns>
DEVICE void pin(RegisterOperand<kColumns>& left) {
  UNROLLED_FOR (int i = 0; i < kColumns / 4; ++i) pin(left.blocks[i / 4][i % 4]);
}
template <SumOver kSumOver, class Tile>
DEVICE void pin(const SharedOperand<kSumOver, Tile>&) {}

enum class Result { kAssign, kAdd };

// Starts result = a b, or result += a b. Nothing may touch the result, or change an operand, before `finish_products`.
template <Result kResult, int kColumns, class Left, class Right>
DEVICE void start_product(Fragment<16, kColumns>& result, Left a, Right b) {
  static_assert(Left::kDepth == Right::kDepth);
  if constexpr (kResult == Result::kAdd) pin(result);
  pin(a);
  wgmma_fence();
  UNROLLED_FOR (int k = 0; k < Right::kDepth; k += 16) {
    if (kResult == Result::kAssign && k == 0) {
      wgmma<false, Left::kTransposed, Right::kTransposed>(result.values[0], a.at(k), b.at(k));
    } else {
      wgmma<true, Left::kTransposed, Right::kTransposed>(result.values[0], a.at(k), b.at(k));
    }
  }
  wgmma_commit();
}

// Waits for all but the latest kStillRunning products. `results` are those of the products that this ends.
template <int kStillRunning, class... Results>
DEVICE void finish_products(Results&... results) {
  wgmma_wait<kStillRunning>();
  (pin(results), ...);
}
