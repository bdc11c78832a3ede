// dQ's sums: a float32 array of zeros, to which every tile of keys adds.
//
// It is in fragment order, so that each of a warp's additions covers whole sectors, one after another. A head is a
// row-major matrix of blocks of 16 queries x 8 columns, and a block is the four values of each of 32 lanes: lane by
// lane where one instruction can add four floats, and otherwise the even columns and then the odd ones. XLA undoes that
// as it rounds the sums. A head of only a few queries has lower blocks, so that they are not mostly padding.
#pragma once

#include "attention/mask.cuh"

constexpr int kBlockFloats = Tiles::kSumRows * 8;
constexpr bool kAddsFour = Options::kAddsFour && Tiles::kSumRows == 16;

// Adds a warp's fragment, straight from the registers. Its rows beyond the query length are zeros.
template <class F>
DEVICE void add_query_gradient(const Parameters& p, const Mask& mask, int example, int head, int first_query,
                               int first_column, const F& gradient) {
  constexpr int kBlocksAcross = Options::kHeadDim / 8;
  const int64 first_row = head_start(p, example, head, ceil_div(p.queries, 16)) + unsigned(first_query) / 16;
  float* first = p.d_query + (first_row * kBlocksAcross + unsigned(first_column) / 8) * kBlockFloats;
  first += lane_index() * (kAddsFour ? 4 : 1);

  UNROLLED_FOR (int m = 0; m < F::kThreadRows / 2; ++m) {
    if (first_query + 16 * m >= mask.query_length) continue;
    UNROLLED_FOR (int c = 0; c < F::kThreadColumns; c += 2) {
      if (Options::kHeadDim < Tiles::kHeadDim && first_column + F::column_step(c) >= Options::kHeadDim) continue;
      float* block = first + (m * kBlocksAcross + F::column_step(c) / 8) * kBlockFloats;
      const float* values = &gradient.values[m][2 * c];
      if constexpr (kAddsFour) {
        add_four(block, values);
      } else {
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const int row = lane_row() + i / 2 * 8;
          if (Tiles::kSumRows == 16 || row < Tiles::kSumRows)
            add_one(block + i % 2 * kBlockFloats / 2 + i / 2 * 32, values[i]);
        }
      }
    }
  }
}
