// The GEMM on AMX. It reads the same panels as the GEMM on vector registers, in *fragments* of 16 by 16 words.
//
// All tile registers keep one shape, since changing it takes longer than a small product. So a fragment that is cut
// short or transposed is first copied, with zeros for the words that are missing.
#pragma once

#include "cpu/kernels/amx.h"
#include "cpu/kernels/gemm_operands.h"

namespace jax_attn::cpu {
namespace {

// A thread may call `gemm` only while it has one of these. Other libraries give the tile registers other shapes.
struct GemmScope {
  GemmScope() { amx::configure({}); }
  ~GemmScope() { amx::release(); }
  GemmScope(const GemmScope&) = delete;
};

constexpr Index kFragment = 16;

struct Fragment {
  const float* data;
  Index stride_bytes;
};

struct alignas(64) FragmentBuffer {
  float words[kFragment][kFragment];
};

// Returns the fragment that starts at `from`, of which only so many `rows` and `words` may be read.
ALWAYS_INLINE Fragment padded(const float* from, Index stride, Index rows, Index words, FragmentBuffer& buffer) {
  if (rows >= kFragment && words >= kFragment) return {from, stride * 4};
  for (Index i = 0; i < kFragment; ++i) {
    UNROLLED for (Index j = 0; j < kFragment; j += kLanes) {
      store(&buffer.words[i][j], i < rows && j < words ? load_partial(from + i * stride + j, (words - j) * 4) : Vec{});
    }
  }
  return {buffer.words[0], sizeof buffer.words[0]};
}

// Returns the transpose of the fragment that starts at `from`, of which only so many `rows` may be read.
ALWAYS_INLINE Fragment padded_transpose(const float* from, Index stride, Index rows, FragmentBuffer& buffer) {
  for (Index row = 0; row < kFragment; row += kLanes) {
    for (Index column = 0; column < kFragment; column += kLanes) {
      Vec block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) block[i] =
          row + i < rows ? load(from + (row + i) * stride + column) : Vec{};
      transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(&buffer.words[column + i][row], block[i]);
    }
  }
  return {buffer.words[0], sizeof buffer.words[0]};
}

// Up to two by two fragments of the result. Tile registers 0 to 3 hold their sums, 4 and 5 the left operand's
// fragments, and 6 and 7 the right one's.
struct ResultBlock {
  Index row = 0, column = 0, rows = 0, columns = 0;

  bool is_tall() const { return rows > kFragment; }
  bool is_wide() const { return columns > kFragment; }

  ALWAYS_INLINE void start() const { amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>(); }

  ALWAYS_INLINE void multiply_add(const Fragment* lhs, const Fragment* rhs) const {
    amx::load<4>(lhs[0].data, lhs[0].stride_bytes);
    amx::load<6>(rhs[0].data, rhs[0].stride_bytes);
    amx::multiply_add<0, 4, 6>();
    if (is_wide()) amx::load<7>(rhs[1].data, rhs[1].stride_bytes), amx::multiply_add<1, 4, 7>();
    if (is_tall()) amx::load<5>(lhs[1].data, lhs[1].stride_bytes), amx::multiply_add<2, 5, 6>();
    if (is_tall() && is_wide()) amx::multiply_add<3, 5, 7>();
  }

  ALWAYS_INLINE void store_sums(Panel sums) const {
    amx::store<0>(sums[0], sums.stride * 4);
    if (is_wide()) amx::store<1>(sums[0] + kFragment, sums.stride * 4);
    if (is_tall()) amx::store<2>(sums[kFragment], sums.stride * 4);
    if (is_tall() && is_wide()) amx::store<3>(sums[kFragment] + kFragment, sums.stride * 4);
  }

  ALWAYS_INLINE void write_back(Panel result, Panel sums, const GemmUpdate& update) const {
    update.apply([=, *this](auto combine) INLINE_LAMBDA {
      for (Index i = 0; i < rows; ++i) {
        float* const to = result[row + i] + column;
        for (Index j = 0; j < columns; j += kLanes) store(to + j, combine(load(sums[i] + j), to + j, row + i));
      }
    });
  }
};

// Computes the product over up to kBlockDepth `words`, for up to kTile rows.
void gemm_depth_block(Panel result, LhsOperand lhs, Panel rhs, Index rows, Index columns, Index words,
                      const GemmUpdate& update, Prefetcher& prefetcher) {
  constexpr Index kMostSteps = kBlockDepth / kFragment, kBlock = 2 * kFragment;
  const Index steps = ceil_div(words, kFragment);
  Fragment left[kMostSteps][kTile / kFragment], right[kMostSteps][2];
  FragmentBuffer left_buffers[kMostSteps][kTile / kFragment], right_buffers[2];
  for (Index step = 0; step < steps; ++step) {
    for (Index i = 0; i * kFragment < rows; ++i) {
      const float* first = lhs.data + (i * lhs.row_stride + step * lhs.depth_stride) * kFragment;
      const Index words_left = words - step * kFragment;
      left[step][i] = lhs.depth_stride == 1
                          ? padded(first, lhs.row_stride, rows - i * kFragment, words_left, left_buffers[step][i])
                          : padded_transpose(first, lhs.depth_stride, words_left, left_buffers[step][i]);
    }
  }

  alignas(64) float sum_storage[kBlock * kBlock];
  const Panel sums = {sum_storage, kBlock};
  ResultBlock previous;
  for (Index column = 0; column < columns; column += kBlock) {
    for (Index step = 0; step < steps; ++step) {
      for (Index j = 0; j < 2 && column + j * kFragment < columns; ++j) {  // Only the last step can need a buffer.
        right[step][j] = padded(rhs[step * kFragment] + column + j * kFragment, rhs.stride, words - step * kFragment,
                                kFragment, right_buffers[j]);
      }
    }
    for (Index row = 0; row < rows; row += kBlock) {
      const ResultBlock block = {row, column, std::min(kBlock, rows - row), std::min(kBlock, columns - column)};
      block.start();
      for (Index step = 0; step < steps; ++step) block.multiply_add(left[step] + row / kFragment, right[step]);
      // The vector units finish the block before, while the tile unit multiplies.
      prefetcher.issue(kBlock * kBlock / kLanes);
      previous.write_back(result, sums, update);
      block.store_sums(sums);
      previous = block;
    }
  }
  previous.write_back(result, sums, update);
}

// Computes lhs @ rhs, and combines it with `result` as `update` says. Meanwhile it issues the pending prefetches.
void gemm(Panel result, LhsOperand lhs, Panel rhs, GemmShape shape, GemmUpdate update, Prefetcher& prefetcher) {
  for_each_depth_block(lhs, rhs, shape.depth, update, [&](LhsOperand left, Panel right, Index words, GemmUpdate each) {
    gemm_depth_block(result, left, right, shape.rows, shape.columns, words, each, prefetcher);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
