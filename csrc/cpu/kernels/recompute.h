// Recomputes the forward pass's scores and softmax weights, for the backward and tangent kernels.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/skinny_qk.h"

namespace jax_attn::cpu {
namespace {

// Computes scale * Q K^T, rounded exactly as in the forward pass. The panels begin at the subtile's first query and
// key.
void recompute_qk(const Call& call, const Subtile& subtile, float scale, Panel queries, Panel transposed_keys,
                  Panel products, Prefetcher& prefetcher) {
  const Index rows = subtile.queries.size(), keys = subtile.keys.size();
  if (uses_skinny_qk(call, call.queries)) {
    RowStream stream, nothing_next;
    stream.start({call.key.from(subtile.example, subtile.head / call.group_size(), subtile.keys.begin), keys},
                 skinny_keys(bytes_of(call.key.dtype)), RowStream::kRuns);
    skinny_qk(products, queries, rows, stream, nothing_next, scale);
  } else {
    gemm(products, untransposed(queries), transposed_keys, {rows, keys, call.query.width}, assign(scale), prefetcher);
  }
}

// Each row's maximum score and sum of exponentials, as saved by the forward pass.
struct SoftmaxStatistics {
  const float *const row_max, *const row_sum;

  explicit SoftmaxStatistics(const Call& call)
      : row_max(call.array<float>("row_max", "bnt")), row_sum(call.array<float>("row_sum", "bnt")) {
    for (const char* name : {"row_max", "row_sum"}) call.require_present(name);
  }
};

// The rows of a tile: some queries of one head or, in sparse attention, some heads of one query.
struct TileRows {
  Index example;
  Range heads, queries;

  TileRows(Index example, Index head, Range queries) : example(example), heads{head, head + 1}, queries(queries) {}
  TileRows(Index example, Range heads, Index query) : example(example), heads(heads), queries{query, query + 1} {}

  Index size() const { return heads.size() * queries.size(); }

  // Where the rows are in an array of [B,N,T].
  Index first_index(const Call& call) const { return call.query_index(example, heads.begin) + queries.begin; }
  Index index_stride(const Call& call) const { return heads.size() > 1 ? call.size_of("t") : 1; }

  RowView in(const TensorView& tensor) const {
    return heads.size() > 1 ? tensor.across_heads(example, heads.begin, queries.begin)
                            : tensor.from(example, heads.begin, queries.begin);
  }
};

// Recomputes the softmax weights P = exp(score - row_max) / row_sum for the rows of one tile.
class RecomputedWeights {
 public:
  void start(const Call& call, const SoftmaxStatistics& statistics, const TileRows& rows) {
    const Index first = rows.first_index(call), stride = rows.index_stride(call), count = rows.size();
    for (Index i = 0; i < round_up(count, kExpInterleave); ++i) {
      const bool is_empty = i >= count || statistics.row_sum[first + i * stride] == 0;
      row_max_[i] = is_empty ? kInfinity : statistics.row_max[first + i * stride];
      inverse_sum_[i] = is_empty ? 0 : 1 / statistics.row_sum[first + i * stride];
    }
  }

  bool is_empty(Index row) const { return inverse_sum_[row] == 0; }

  // Turns scores into weights in place, and calls `callback(weights, i, j)` on each vector. `scores` starts at the
  // first of `rows`. The number of rows is rounded up to a multiple of kExpInterleave.
  template <typename Callback>
  ALWAYS_INLINE void recompute(float* scores, Range rows, Index keys, Callback callback) const {
    for (Index first = 0; first < rows.size(); first += kExpInterleave) {
      Vec row_max[kExpInterleave], inverse_sum[kExpInterleave], weights[kExpInterleave];
      UNROLLED for (int i = 0; i < kExpInterleave; ++i) {
        row_max[i] = splat(row_max_[rows.begin + first + i]);
        inverse_sum[i] = splat(inverse_sum_[rows.begin + first + i]);
      }
      for (Index j = 0; j < keys; j += kLanes) {
        UNROLLED for (int i = 0; i < kExpInterleave; ++i) weights[i] =
            load(scores + (first + i) * kTile + j) - row_max[i];
        exp_interleaved(weights);
        UNROLLED for (int i = 0; i < kExpInterleave; ++i) {
          weights[i] *= inverse_sum[i];
          store(scores + (first + i) * kTile + j, weights[i]);
          callback(weights[i], first + i, j);
        }
      }
    }
  }

 private:
  float row_max_[kTile], inverse_sum_[kTile];
};

// Returns weight * x, but 0 where the weight is 0, because the tangent of a masked score may be NaN or infinite.
ALWAYS_INLINE Vec weighted(Vec weight, Vec x) { return weight == 0 ? Vec{} : weight * x; }

}  // namespace
}  // namespace jax_attn::cpu
