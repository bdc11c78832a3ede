// How the kernels of derivatives find the forward pass's products and weights again.
#pragma once

#include "cpu/kernels/products.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/thin_products.h"

namespace jax_attn::cpu {
namespace {

// scale * q.k, rounded exactly as in the forward pass. The panels begin at the patch's first query and key.
void recompute_products(const Call& call, const Patch& patch, float scale, Panel queries, Panel transposed_keys,
                        Panel products, Lookahead& lookahead) {
  const Index rows = patch.queries.size(), keys = patch.keys.size();
  if (is_thin(call, call.queries)) {
    Stream nothing;
    dot_rows(products, queries, rows, call.key.from(patch.example, patch.head / call.group(), patch.keys.begin), keys,
             nothing);
  } else {
    multiply(products, as_is(queries), transposed_keys, {rows, keys, call.query.width},
             assign(call.is_short() ? 1 : scale), lookahead);
  }
  if (call.is_short()) apply_scale(scale, patch, products);  // As the decode kernel does.
}

// What the forward pass saved of each row.
struct Statistics {
  const float *const row_max, *const row_sum;

  explicit Statistics(const Call& call)
      : row_max(call.array<float>("row_max", "bnt")), row_sum(call.array<float>("row_sum", "bnt")) {
    for (const char* name : {"row_max", "row_sum"}) call.require_present(name);
  }
};

// For one tile of queries. A weight is exp(score - row_max) / row_sum.
class Weights {
 public:
  void start(const Call& call, const Statistics& statistics, Index example, Index head, Range queries) {
    const Index first = call.head_index(example, head) * call.queries + queries.begin;
    for (Index i = 0; i < round_up(queries.size(), kChains); ++i) {
      const bool is_empty = i >= queries.size() || statistics.row_sum[first + i] == 0;
      largest_[i] = is_empty ? kInfinity : statistics.row_max[first + i];
      inverse_sum_[i] = is_empty ? 0 : 1 / statistics.row_sum[first + i];
    }
  }

  bool is_empty(Index row) const { return inverse_sum_[row] == 0; }

  // From scores to weights in place, in a tile that starts at the first of `rows`. It calls `use(vector, i, j)` with
  // each. Both also reach the rows up to the next multiple of kChains.
  template <typename Use>
  ALWAYS_INLINE void recompute(float* scores, Range rows, Index keys, Use use) const {
    for (Index first = 0; first < rows.size(); first += kChains) {
      Vec largest[kChains], inverse_sum[kChains], weights[kChains];
      UNROLLED for (int i = 0; i < kChains; ++i) {
        largest[i] = splat(largest_[rows.begin + first + i]);
        inverse_sum[i] = splat(inverse_sum_[rows.begin + first + i]);
      }
      for (Index j = 0; j < keys; j += kLanes) {
        UNROLLED for (int i = 0; i < kChains; ++i) weights[i] = load(scores + (first + i) * kTile + j) - largest[i];
        exp_each(weights);
        UNROLLED for (int i = 0; i < kChains; ++i) {
          weights[i] *= inverse_sum[i];
          store(scores + (first + i) * kTile + j, weights[i]);
          use(weights[i], first + i, j);
        }
      }
    }
  }

 private:
  float largest_[kTile], inverse_sum_[kTile];
};

// A hidden score's tangents may be anything.
ALWAYS_INLINE Vec weighted(Vec weight, Vec x) { return weight == 0 ? Vec{} : weight * x; }

}  // namespace
}  // namespace jax_attn::cpu
