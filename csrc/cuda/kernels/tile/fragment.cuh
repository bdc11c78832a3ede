// Float32 matrices in a warp's registers, in the accumulator layout that mma.sync and wgmma share.
#pragma once

#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr int kMmaK = 32 / sizeof(Element);  // One tensor-core instruction's extent along k.

// Lane 4g + t holds rows g, g + 8, ... and columns 2t, 2t + 1, 2t + 8, 2t + 9, ...
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A warp's kRows x kColumns part of a matrix. Consecutive groups of 16 columns are kPitch columns apart in that matrix,
// which lets warps interleave their columns.
template <int kRows, int kColumns, int kPitch = 16>
struct Fragment {
  static_assert(kRows % 16 == 0 && kColumns % 8 == 0);
  static constexpr int kThreadRows = kRows / 8, kThreadColumns = kColumns / 4;

  float values[kRows / 16][kColumns / 2];

  // The offsets of a thread's r-th row and c-th column from its first row and column.
  static DEVICE constexpr int row_offset(int r) { return 8 * r; }
  static DEVICE constexpr int column_offset(int c) { return c / 4 * kPitch + c % 4 / 2 * 8 + c % 2; }

  DEVICE float& at(int r, int c) { return values[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }
  DEVICE float at(int r, int c) const { return values[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  template <class Body>
  static DEVICE void for_each(Body body) {
    UNROLLED_FOR (int c = 0; c < kThreadColumns; ++c) {
      UNROLLED_FOR (int r = 0; r < kThreadRows; ++r) body(r, c);
    }
  }

  DEVICE void clear() {
    for_each([&](int r, int c) { at(r, c) = 0; });
  }

  // Rounds the 16 x 16 block (m, k) to 16 bits, as the four registers that both an A operand and stmatrix take.
  DEVICE void pack_block(unsigned (&words)[4], int m, int k) const {
    const float* block = &values[m][8 * k];
    UNROLLED_FOR (int i = 0; i < 4; ++i) words[i] = pack_pair<Element>(block[2 * i], block[2 * i + 1]);
  }

  // Rounds the 16 x kMmaK block of attention weights at (row, column) to be the A operand of mma.sync.
  DEVICE void to_operand_a(unsigned (&words)[4], int row, int column) const {
    if constexpr (kTf32) {
      // Rounds by adding half a TF32 ulp, since the tensor cores truncate. That can turn a NaN into a number, but the
      // NaN has already reached the row's softmax sum.
      UNROLLED_FOR (int i = 0; i < 4; ++i) {
        words[i] = __float_as_uint(at(row / 8 + i % 2, column / 4 + i / 2)) + (kRoundsToTf32 ? 0x1000 : 0);
      }
    } else {
      pack_block(words, row / 16, column / 16);
    }
  }
};

// Stores two consecutive elements, converted to Out.
template <class Out>
DEVICE void store_global_pair(Out* address, float low, float high) {
  if constexpr (kIsSame<Out, float>) {
    *reinterpret_cast<float2*>(address) = {low, high};
  } else {
    *reinterpret_cast<unsigned*>(address) = pack_pair<Out>(low, high);
  }
}

// Stores the thread's r-th row of a fragment that begins at `first_column`, skipping columns from kWidth on. The whole
// warp must call this, and lanes for which `is_valid` is false store nothing.
template <int kWidth, class Out, class Frag>
DEVICE void store_global_row(Out* row, bool is_valid, const Frag& fragment, int r, int first_column) {
  static_assert(kWidth % 8 == 0 && Frag::kThreadColumns % 4 == 0);
  auto value = [&](int c) { return fragment.at(r, c); };
  if constexpr (kIsSame<Out, float>) {
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; c += 2) {
      const int column = first_column + lane_column() + Frag::column_offset(c);
      if (is_valid && column < kWidth) store_global_pair(row + column, value(c), value(c + 1));
    }
  } else {
    // Neighbouring lanes swap a word, so that each store fills whole 32-byte sectors.
    const bool odd = lane_index() % 2;
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; c += 4) {
      const unsigned left_pair = pack_pair<Out>(value(c), value(c + 1));
      const unsigned right_pair = pack_pair<Out>(value(c + 2), value(c + 3));
      const unsigned received = __shfl_xor_sync(kFullWarpMask, odd ? left_pair : right_pair, 1);
      const int column = first_column + lane_column() + (odd ? 6 : 0) + Frag::column_offset(c);
      if (is_valid && column < kWidth) {
        *reinterpret_cast<uint2*>(row + column) = {odd ? received : left_pair, odd ? right_pair : received};
      }
    }
  }
}
