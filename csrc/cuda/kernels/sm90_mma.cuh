// Warpgroup matrix products on wgmma: 64 rows, 16 to a warp, running behind the instructions that follow.
//
// jax_attn/_backends/cuda/wgmma.py writes the overloads of `wgmma`, one for each width.
#pragma once

#include "fragment.cuh"
#include "shared_tile.cuh"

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
    uint64 descriptor;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(descriptor)
        : "r"(start_ + (bytes / 16 + (kNextPanel << 16))), "n"(kNextEightRows | kSwizzle << 30));
    return descriptor;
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

// Keeps the compiler from moving a use of these registers across the fence or wait beside it.
template <int kColumns>
DEVICE void pin(Fragment<16, kColumns>& fragment) {
  UNROLLED_FOR (float& value : fragment.values[0]) asm volatile("" : "+f"(value)::"memory");
}
template <int kColumns>
DEVICE void pin(RegisterOperand<kColumns>& left) {
  UNROLLED_FOR (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(left.blocks[i / 4][i % 4])::"memory");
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
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED_FOR (int k = 0; k < Right::kDepth; k += 16) {
    if (kResult == Result::kAssign && k == 0) {
      wgmma<false, Left::kTransposed, Right::kTransposed>(result.values[0], a.at(k), b.at(k));
    } else {
      wgmma<true, Left::kTransposed, Right::kTransposed>(result.values[0], a.at(k), b.at(k));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kStillRunning products. `results` are those of the products that this ends.
template <int kStillRunning, class... Results>
DEVICE void finish_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (pin(results), ...);
}
