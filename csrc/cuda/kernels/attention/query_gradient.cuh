// The dQ accumulator: a zeroed float32 array in global memory, to which every key tile adds its contribution.
//
// It is stored in fragment order, so that each of a warp's atomic additions covers whole, consecutive 32-byte sectors.
// A head is a row-major matrix of blocks of 16 queries x 8 columns, and a block holds four values from each of the 32
// lanes. With vector atomics they are ordered lane by lane; otherwise the even columns come before the odd ones. XLA
// restores the usual order when it rounds dQ to its final type. With only a few queries the blocks have fewer than 16
// rows, so that they are not mostly padding.
#pragma once

#include "attention/mask.cuh"

constexpr int kFloatsPerBlock = Tiles::kDqBlockRows * 8;
constexpr bool kUsesVectorAtomics = Options::kHasVectorAtomics && Tiles::kDqBlockRows == 16;

// Adds a warp's fragment of dQ directly from its registers. The fragment's rows beyond the query length are zeros.
template <class Frag>
DEVICE void atomic_add_query_gradient(const Parameters& p, const Mask& mask, int example, int head, int first_query,
                                      int first_column, const Frag& gradient) {
  constexpr int kBlocksPerRow = Options::kHeadDim / 8;
  const int64 first_row = head_offset(p, example, head, ceil_div(p.queries, 16)) + unsigned(first_query) / 16;
  float* first = p.d_query + (first_row * kBlocksPerRow + unsigned(first_column) / 8) * kFloatsPerBlock;
  first += lane_index() * (kUsesVectorAtomics ? 4 : 1);

  UNROLLED_FOR (int m = 0; m < Frag::kThreadRows / 2; ++m) {
    if (first_query + 16 * m >= mask.query_length) continue;
    UNROLLED_FOR (int c = 0; c < Frag::kThreadColumns; c += 2) {
      if (Options::kHeadDim < Tiles::kHeadDim && first_column + Frag::column_offset(c) >= Options::kHeadDim) continue;
      float* block = first + (m * kBlocksPerRow + Frag::column_offset(c) / 8) * kFloatsPerBlock;
      const float* values = &gradient.values[m][2 * c];
      if constexpr (kUsesVectorAtomics) {
        atomic_add_v4(block, values);
      } else {
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const int row = lane_row() + i / 2 * 8;
          if (Tiles::kDqBlockRows == 16 || row < Tiles::kDqBlockRows) {
            atomic_add(block + i % 2 * kFloatsPerBlock / 2 + i / 2 * 32, values[i]);
          }
        }
      }
    }
  }
}
