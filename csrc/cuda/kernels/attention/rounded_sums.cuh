// The row sums of the attention weights after they are rounded to the tensor cores' input type.
//
// They are computed as a product with a matrix of ones. That takes one instruction for 16 x 16 weights, where unpacking
// and adding them would take sixteen.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"

template <class Weights>
class RoundedRowSums {
  static constexpr int kRows = Weights::kThreadRows, kSteps = 4 * Weights::kThreadColumns / kMmaK;
  // Products into one accumulator form a dependency chain. A warp with only 16 rows hides that latency with a second
  // chain, unless registers are short: in a block of many threads, or with dropout.
  static constexpr int kChains = kRows == 2 && Tiles::kThreads < 512 && !Options::kDropout ? 2 : 1;
  static constexpr unsigned kOnes = kTf32 ? 0x3F800000 : kIsSame<Element, BFloat16> ? 0x3F803F80 : 0x3C003C00;

 public:
  DEVICE void rescale_and_add(const float (&correction)[kRows], const Weights& weights) {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      UNROLLED_FOR (auto& chain : chains_) chain.at(r, 0) *= correction[r];
    }
    UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
      UNROLLED_FOR (int m = 0; m < kRows / 2; ++m) {
        unsigned block[4];
        weights.to_operand_a(block, 16 * m, step * kMmaK);
        mma_sync(chains_[step % kChains].values[m], block, kOnes, kOnes);
      }
    }
  }

  DEVICE float row_sum(int r) const {
    return kChains == 1 ? chains_[0].at(r, 0) : chains_[0].at(r, 0) + chains_[kChains - 1].at(r, 0);
  }

 private:
  Fragment<8 * kRows, 8> chains_[kChains] = {};  // Only each thread's first column is rescaled and read.
};
