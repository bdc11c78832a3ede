// A bundle is as many small matrices as a vector has lanes, one in each. So an element is a vector, and its products
// waste no lane and need no shuffle, however small or odd the matrices are.
#pragma once

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Where each lane's matrix lies. They differ only in where they begin, and in how many rows they have.
class Strands {
 public:
  // The rows that lie so many bytes on are fetched meanwhile.
  explicit Strands(Index ahead = 0) : ahead_(ahead) {}

  // A lane that is never set has no rows.
  void set(int lane, Rows rows, Index count) { like_ = rows, first_[lane] = rows.data, counts_[lane] = count; }

  // `count` rows for each of so many lanes, which start `step` rows apart.
  static Strands in(Panel panel, Index lanes, Index step, Index count, Index width) {
    Strands all;
    for (int lane = 0; lane < lanes; ++lane) all.set(lane, panel.from(lane * step).as_rows(width), count);
    return all;
  }

  DType dtype() const { return like_.dtype; }
  Index width() const { return like_.width; }
  bool has(int lane, Index row) const { return row < counts_[lane]; }

  template <typename Element>
  ALWAYS_INLINE Element* at(int lane, Index i, Index j) const {
    Element* found = reinterpret_cast<Element*>(first_[lane] + i * like_.stride) + j;
    prefetch(found, ahead_);
    return found;
  }

 private:
  Index ahead_;
  Rows like_ = {};
  std::byte* first_[kLanes] = {};
  Index counts_[kLanes] = {};
};

// The products of a block's rows and columns fill half of the registers.
constexpr int kBundleRows = 4, kBundleColumns = kRegisters / 8;

struct Bundle {
  Vec* data;
  Index rows, columns, row_stride, column_stride;

  // It may be read and written up to whole blocks either way, and its rows up to whole vectors of elements.
  static Bundle take(Scratch& scratch, Index rows, Index columns) {
    const Index stride = round_up(columns, kLanes) + 1;  // Odd, for the cache's sake.
    return {scratch.take<Vec>(round_up(rows, kBundleRows) * stride), rows, columns, stride, 1};
  }

  Vec& at(Index i, Index j) const { return data[i * row_stride + j * column_stride]; }
  Bundle transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  void clear() const { std::fill_n(data, round_up(rows, kBundleRows) * row_stride, Vec{}); }

  // Rows that a strand lacks are zeros.
  void gather(const Strands& from) const {
    with_element(from.dtype(), [&, *this]<typename Element>(Element) {
      for (Index i = 0, width = from.width(); i < rows; ++i) {
        for (Index j = 0; j < columns; j += kLanes) {
          Vec block[kLanes];
          UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
            block[lane] = from.has(lane, i) ? read(from.at<Element>(lane, i, j), width - j) : Vec{};
          }
          transpose(block);
          UNROLLED for (int k = 0; k < kLanes; ++k) data[i * row_stride + j + k] = block[k];
        }
      }
    });
  }

  void scatter(const Strands& to) const {
    with_element(to.dtype(), [&, *this]<typename Element>(Element) {
      for (Index i = 0, width = to.width(); i < rows; ++i) {
        for (Index j = 0; j < columns; j += kLanes) {
          Vec block[kLanes];
          UNROLLED for (int k = 0; k < kLanes; ++k) block[k] = data[i * row_stride + j + k];
          transpose(block);
          UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
            if (to.has(lane, i)) write(to.at<Element>(lane, i, j), block[lane], width - j);
          }
        }
      }
    });
  }
};

// result = factors * left right, lane by lane; or that is added to it. Each sum runs in order of depth from zero, so up
// to a depth of `kBlockDepth` it has the bits that a product of panels gives.
template <bool kAdds = false>
void multiply(Bundle result, Bundle left, Bundle right, Vec factors) {
  for (Index i = 0; i < result.rows; i += kBundleRows) {
    for (Index j = 0; j < result.columns; j += kBundleColumns) {
      Vec sums[kBundleRows][kBundleColumns] = {};
      for (Index k = 0; k < left.columns; ++k) {
        UNROLLED for (int r = 0; r < kBundleRows; ++r) {
          UNROLLED for (int c = 0; c < kBundleColumns; ++c) sums[r][c] += left.at(i + r, k) * right.at(k, j + c);
        }
      }
      UNROLLED for (int r = 0; r < kBundleRows; ++r) {
        Vec* to = &result.at(i + r, j);
        UNROLLED for (int c = 0; c < kBundleColumns; ++c) {
          to[c] = kAdds ? sums[r][c] * factors + to[c] : sums[r][c] * factors;
        }
      }
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
