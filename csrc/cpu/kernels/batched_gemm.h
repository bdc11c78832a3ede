// A batched GEMM for tiny matrices, in an interleaved ("compact") layout: each SIMD lane holds a different matrix, so
// one matrix element is a whole vector. No lane is wasted and no shuffle is needed, however small or odd the sizes are.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/prefetch.h"

namespace jax_attn::cpu {
namespace {

// For each lane, where its matrix lies in memory. The matrices differ only in their address and their number of rows.
class LaneViews {
 public:
  // Each access also prefetches the address `prefetch_distance` bytes further on.
  explicit LaneViews(Index prefetch_distance = 0) : prefetch_distance_(prefetch_distance) {}

  // A lane that is never set has no rows.
  void set(int lane, RowView rows, Index count) { format_ = rows, first_[lane] = rows.data, counts_[lane] = count; }

  // Views of `lanes` matrices of `count` rows each, which start `step` rows apart in a panel.
  static LaneViews in_panel(Panel panel, Index lanes, Index step, Index count, Index width) {
    LaneViews views;
    for (int lane = 0; lane < lanes; ++lane) views.set(lane, panel.from(lane * step).as_rows(width), count);
    return views;
  }

  DType dtype() const { return format_.dtype; }
  Index width() const { return format_.width; }
  bool has(int lane, Index row) const { return row < counts_[lane]; }

  template <typename Element>
  ALWAYS_INLINE Element* at(int lane, Index i, Index j) const {
    Element* found = reinterpret_cast<Element*>(first_[lane] + i * format_.stride) + j;
    prefetch(found, prefetch_distance_);
    return found;
  }

 private:
  Index prefetch_distance_;
  RowView format_ = {};
  std::byte* first_[kLanes] = {};
  Index counts_[kLanes] = {};
};

// The register block of `batched_gemm`. Its accumulators take half of the registers.
constexpr int kBatchedRows = 4, kBatchedColumns = kRegisters / 8;

// kLanes matrices of the same shape: lane l of element (i, j) belongs to matrix l.
struct InterleavedMatrix {
  Vec* data;
  Index rows, columns, row_stride, column_stride;

  // The storage is padded, so that rows can be accessed in whole register blocks and columns in whole vectors.
  static InterleavedMatrix allocate(Scratch& scratch, Index rows, Index columns) {
    const Index stride = round_up(columns, kLanes) + 1;  // An odd stride avoids cache set conflicts.
    return {scratch.allocate<Vec>(round_up(rows, kBatchedRows) * stride), rows, columns, stride, 1};
  }

  Vec& at(Index i, Index j) const { return data[i * row_stride + j * column_stride]; }
  // The GEMM word that begins with element (i, j). In the bfloat16 variants it also has the row's next element.
  ALWAYS_INLINE Vec word_at(Index i, Index j) const {
#ifdef JAX_ATTN_BF16_DOT
    return interleave(at(i, j), j + 1 < columns ? at(i, j + 1) : Vec{});
#else
    return at(i, j);
#endif
  }
  InterleavedMatrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  void clear() const { std::fill_n(data, round_up(rows, kBatchedRows) * row_stride, Vec{}); }

  // Loads each lane's matrix into this layout. Rows beyond the end of a lane's matrix become zeros.
  void gather(const LaneViews& from) const {
    dispatch_dtype(from.dtype(), [&, *this]<typename Element>(Element) {
      for (Index i = 0, width = from.width(); i < rows; ++i) {
        for (Index j = 0; j < columns; j += kLanes) {
          Vec block[kLanes];
          UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
            block[lane] = from.has(lane, i) ? load_as_float(from.at<Element>(lane, i, j), width - j) : Vec{};
          }
          transpose(block);
          UNROLLED for (int k = 0; k < kLanes; ++k) data[i * row_stride + j + k] = block[k];
        }
      }
    });
  }

  // The inverse of `gather`.
  void scatter(const LaneViews& to) const {
    dispatch_dtype(to.dtype(), [&, *this]<typename Element>(Element) {
      for (Index i = 0, width = to.width(); i < rows; ++i) {
        for (Index j = 0; j < columns; j += kLanes) {
          Vec block[kLanes];
          UNROLLED for (int k = 0; k < kLanes; ++k) block[k] = data[i * row_stride + j + k];
          transpose(block);
          UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
            if (to.has(lane, i)) store_from_float(to.at<Element>(lane, i, j), block[lane], width - j);
          }
        }
      }
    });
  }
};

// result = factors * (lhs @ rhs) in each lane, or += if kAccumulate. Each dot product is summed in order from zero, so
// up to a depth of `kBlockDepth` the result is bitwise equal to that of `gemm`.
template <bool kAccumulate = false>
void batched_gemm(InterleavedMatrix result, InterleavedMatrix lhs, InterleavedMatrix rhs, Vec factors) {
  for (Index i = 0; i < result.rows; i += kBatchedRows) {
    for (Index j = 0; j < result.columns; j += kBatchedColumns) {
      Vec accumulators[kBatchedRows][kBatchedColumns] = {};
      for (Index k = 0; k < lhs.columns; k += kElementsPerWord) {
        Vec columns[kBatchedColumns];
        UNROLLED for (int c = 0; c < kBatchedColumns; ++c) columns[c] = rhs.transposed().word_at(j + c, k);
        UNROLLED for (int r = 0; r < kBatchedRows; ++r) {
          const Vec row = lhs.word_at(i + r, k);
          UNROLLED for (int c = 0; c < kBatchedColumns; ++c) {
            accumulators[r][c] = multiply_add(row, columns[c], accumulators[r][c]);
          }
        }
      }
      UNROLLED for (int r = 0; r < kBatchedRows; ++r) {
        Vec* to = &result.at(i + r, j);
        UNROLLED for (int c = 0; c < kBatchedColumns; ++c) {
          to[c] = kAccumulate ? accumulators[r][c] * factors + to[c] : accumulators[r][c] * factors;
        }
      }
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
