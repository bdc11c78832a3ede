// Float32 matrices in a warp's registers, in the accumulator layout that mma.sync and wgmma share.
#pragma once

#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr bool kTf32 = kSame<Element, float>;
constexpr int kDepthStep = 32 / sizeof(Element);  // One tensor-core instruction's extent along k.

// Lane 4g + t holds rows g, g + 8, ... and columns 2t, 2t + 1, 2t + 8, 2t + 9, ...
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A warp's kRows x kColumns part of a matrix. Its groups of 16 columns lie kPitch columns apart in that matrix, which
// lets warps interleave their columns.
template <int kRows, int kColumns, int kPitch = 16>
struct Fragment {
  static_assert(kRows % 16 == 0 && kColumns % 8 == 0);
  static constexpr int kThreadRows = kRows / 8, kThreadColumns = kColumns / 4;

  float values[kRows / 16][kColumns / 2];

  // How far a thread's r-th row and c-th column are from its first.
  static DEVICE constexpr int row_step(int r) { return 8 * r; }
  static DEVICE constexpr int column_step(int c) { return c / 4 * kPitch + c % 4 / 2 * 8 + c % 2; }

  DEVICE float& at(int r, int c) { return values[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }
  DEVICE float at(int r, int c) const { return values[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  template <class Visit>
  static DEVICE void for_each(Visit visit) {
    UNROLLED_FOR (int c = 0; c < kThreadColumns; ++c) {
      UNROLLED_FOR (int r = 0; r < kThreadRows; ++r) visit(r, c);
    }
  }

  DEVICE void clear() {
    for_each([&](int r, int c) { at(r, c) = 0; });
  }

  // The 16 x 16 block (m, k) in 16 bits, as the four registers that an A operand and stmatrix both take.
  DEVICE void pack_block(unsigned (&words)[4], int m, int k) const {
    const float* block = &values[m][8 * k];
    UNROLLED_FOR (int i = 0; i < 4; ++i) words[i] = pack<Element>(block[2 * i], block[2 * i + 1]);
  }

  // The 16 x kDepthStep block of weights at (row, column), rounded to be the left operand of mma.sync.
  DEVICE void left_operand(unsigned (&words)[4], int row, int column) const {
    if constexpr (kTf32) {
      // Half a unit is added, and the tensor cores truncate. A NaN may be lost so, but is in its row's sum by now.
      UNROLLED_FOR (int i = 0; i < 4; ++i) words[i] = __float_as_uint(at(row / 8 + i % 2, column / 4 + i / 2)) + 0x1000;
    } else {
      pack_block(words, row / 16, column / 16);
    }
  }
};

// Writes two neighbouring elements.
template <class Out>
DEVICE void write_pair(Out* address, float low, float high) {
  if constexpr (kSame<Out, float>) {
    *reinterpret_cast<float2*>(address) = {low, high};
  } else {
    *reinterpret_cast<unsigned*>(address) = pack<Out>(low, high);
  }
}

// Writes the thread's r-th row to `row`, up to column kWidth. The fragment begins at `first_column`. The whole warp
// calls this; rows that are not `wanted` are left alone.
template <int kWidth, class Out, class F>
DEVICE void write_row(Out* row, bool wanted, const F& fragment, int r, int first_column) {
  static_assert(kWidth % 8 == 0 && F::kThreadColumns % 4 == 0);
  auto value = [&](int c) { return fragment.at(r, c); };
  if constexpr (kSame<Out, float>) {
    UNROLLED_FOR (int c = 0; c < F::kThreadColumns; c += 2) {
      const int column = first_column + lane_column() + F::column_step(c);
      if (wanted && column < kWidth) write_pair(row + column, value(c), value(c + 1));
    }
  } else {
    // Neighbouring lanes swap a word, so that each store fills whole 32-byte sectors.
    const bool odd = lane_index() % 2;
    UNROLLED_FOR (int c = 0; c < F::kThreadColumns; c += 4) {
      const unsigned near = pack<Out>(value(c), value(c + 1)), far = pack<Out>(value(c + 2), value(c + 3));
      const unsigned received = __shfl_xor_sync(kAllLanes, odd ? near : far, 1);
      const int column = first_column + lane_column() + (odd ? 6 : 0) + F::column_step(c);
      if (wanted && column < kWidth) {
        *reinterpret_cast<uint2*>(row + column) = {odd ? received : near, odd ? far : received};
      }
    }
  }
}
