// The GEMM on vector registers, blocked as in BLAS libraries. Nearly all of the time is spent here.
#pragma once

#include "cpu/kernels/gemm_operands.h"

namespace jax_attn::cpu {
namespace {

// Vector registers need no setting up, unlike those of amx_gemm.h.
struct GemmScope {};

// The microkernel's size. Its accumulators, one row of the right operand and one word of the left fill the registers.
constexpr int kMicroRows = 6, kMicroVectors = kRegisters == 32 ? 4 : 2;

// Computes `rows` of the result, in register blocks of kRows x kVectors. Each dot product is summed in order and from
// zero, so it does not depend on the register blocking, and accumulating many GEMMs into one result stays accurate.
template <int kRows, int kVectors>
void microkernel(const Panel& result, const LhsOperand& lhs, const Panel& rhs, Range rows, Index words,
                 const GemmUpdate& update, Prefetcher& prefetcher) {
  const Index row_stride = lhs.row_stride, depth_stride = lhs.depth_stride, rhs_stride = rhs.stride;
  for (Index row = rows.begin; row < rows.end; row += kRows) {
    prefetcher.issue(kRows * kVectors);
    Vec accumulators[kRows][kVectors] = {};
    const float *a = lhs.data + row * row_stride, *b = rhs.data;
#pragma GCC unroll 2
    for (Index word = 0; word < words; ++word, a += depth_stride, b += rhs_stride) {
      Vec columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec element = splat(a[r * row_stride]);
        UNROLLED for (int v = 0; v < kVectors; ++v) accumulators[r][v] =
            multiply_add(element, columns[v], accumulators[r][v]);
      }
    }

    float* to = result[row];
    update.apply([&, stride = result.stride](auto combine) INLINE_LAMBDA {
      UNROLLED for (int r = 0; r < kRows; ++r, to += stride) {
        UNROLLED for (int v = 0; v < kVectors; ++v)
            store(to + v * kLanes, combine(accumulators[r][v], to + v * kLanes, row + r));
      }
    });
  }
}

// Computes kVectors vectors of columns for all rows: with the tallest microkernel first, then with shorter ones.
template <int kVectors>
void gemm_column_block(const Panel& result, const LhsOperand& lhs, const Panel& rhs, Index rows, Index words,
                       const GemmUpdate& update, Prefetcher& prefetcher) {
  // Two blocks of four rows are faster than one of six and one of two. Narrow blocks have the registers for twice
  // the rows, and need them to hide the latency of their multiply-adds.
  constexpr bool kIsTall = 2 * kVectors <= kMicroVectors;
  const Index six_row_blocks = rows / kMicroRows - (rows > kMicroRows && rows % kMicroRows == 2);
  const Index six_row_begin = kIsTall ? six_row_blocks / 2 * 2 * kMicroRows : 0;
  const Index four_row_begin = six_row_blocks * kMicroRows, two_row_begin = rows - (rows - four_row_begin) % 4,
              one_row_begin = rows - rows % 2;
  if (six_row_begin > 0)
    microkernel<kMicroRows * (1 + kIsTall), kVectors>(result, lhs, rhs, {0, six_row_begin}, words, update, prefetcher);
  if (four_row_begin > six_row_begin)
    microkernel<kMicroRows, kVectors>(result, lhs, rhs, {six_row_begin, four_row_begin}, words, update, prefetcher);
  if (two_row_begin > four_row_begin)
    microkernel<4, kVectors>(result, lhs, rhs, {four_row_begin, two_row_begin}, words, update, prefetcher);
  if (one_row_begin > two_row_begin)
    microkernel<2, kVectors>(result, lhs, rhs, {two_row_begin, one_row_begin}, words, update, prefetcher);
  if (rows > one_row_begin)
    microkernel<1, kVectors>(result, lhs, rhs, {one_row_begin, rows}, words, update, prefetcher);
}

// Computes lhs @ rhs, and combines it with `result` as `update` says. Meanwhile it issues the pending prefetches.
void gemm(Panel result, LhsOperand lhs, Panel rhs, GemmShape shape, GemmUpdate update, Prefetcher& prefetcher) {
  const Index vectors = ceil_div(shape.columns, kLanes);
  for (Index done = 0, width; done < vectors; done += width) {
    // Column blocks of three and two vectors are faster than blocks of four and one.
    const Index rest = vectors - done;
    width = rest <= kMicroVectors ? rest : rest < 2 * kMicroVectors ? (rest + 1) / 2 : kMicroVectors;
    auto* columns = width == 1 ? gemm_column_block<1> : gemm_column_block<2>;
    if constexpr (kMicroVectors == 4) {
      if (width > 2) columns = width == 3 ? gemm_column_block<kMicroVectors - 1> : gemm_column_block<kMicroVectors>;
    }
    for_each_depth_block(lhs, rhs.from(0, done * kLanes), shape.depth, update,
                         [&](LhsOperand left, Panel right, Index words, GemmUpdate each) {
                           columns(result.from(0, done * kLanes), left, right, shape.rows, words, each, prefetcher);
                         });
  }
}

}  // namespace
}  // namespace jax_attn::cpu
