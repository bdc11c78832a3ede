// The online softmax of the forward kernels, and their epilogue.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/vector_math.h"

namespace jax_attn::cpu {
namespace {

// The value to subtract from a row's scores: its maximum, or 0 if all are masked, since -inf - -inf is NaN. Kernels
// subtract it before they multiply by log2(e), so a bias of -3e38 does not overflow.
ALWAYS_INLINE Vec safe_max(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

// The decode kernel divides the keys into splits of this size, and merges their results in order. In a batch-invariant
// call the forward kernel does so too.
constexpr Index kKeysPerSplit = 8 * kTile;

// For each row, over the keys so far: the maximum score, the sum of exp(score - row_max), and the values summed with
// those weights. The statistics are processed kLanes rows at a time, so those just past the last row may be read and
// written back unchanged.
struct OnlineSoftmax {
  float *row_max, *row_sum;
  Panel output_accumulator;
  // For each row, a vector of partial sums of the weights after rounding to bfloat16. Only the output's remainder needs
  // them.
  Panel rounded_sums = {};

  static OnlineSoftmax allocate(Scratch& scratch, Index rows, Index value_dim, bool keeps_rounded_sums = false) {
    return {scratch.allocate(rows), scratch.allocate(rows), Panel::allocate(scratch, rows, value_dim),
            keeps_rounded_sums ? Panel::allocate(scratch, rows + kLanes, kLanes) : Panel{}};
  }

  OnlineSoftmax from(Index row) const {
    return {row_max + row, row_sum + row, output_accumulator.from(row), rounded_sums.from(row)};
  }

  void reset_statistics(Index rows) const {
    std::fill_n(row_max, round_up(rows, kLanes), -kInfinity);
    std::fill_n(row_sum, round_up(rows, kLanes), 0.0f);
  }

  void reset(Index rows) const {
    reset_statistics(rows);
    clear(output_accumulator, rows);
    if (rounded_sums.data) clear(rounded_sums, round_up(rows, kLanes));
  }

  void copy(const OnlineSoftmax& other, Index rows) const {
    std::copy_n(other.row_max, round_up(rows, kLanes), row_max);
    std::copy_n(other.row_sum, round_up(rows, kLanes), row_sum);
    std::copy(other.output_accumulator[0], other.output_accumulator[rows], output_accumulator.data);
    if (rounded_sums.data) std::copy(other.rounded_sums[0], other.rounded_sums[rows], rounded_sums.data);
  }

  // One step of the online softmax. Turns a tile's scores into unnormalised weights in place, updates the statistics,
  // and writes the `row_scale` by which the caller must multiply each row of `output_accumulator`. It clobbers the
  // tile's rows up to the next multiple of kExpInterleave. A NaN score makes `row_sum` NaN.
  //
  // With `pack_buffer`, it instead returns the weights as `pack_along_keys` would, which saves a pass over them.
  Panel update(float* scores, Index rows, Index keys, float* row_scale, Panel pack_buffer = {}) const {
    const bool packs = kElementsPerWord > 1 && pack_buffer.data;
    const auto is_row = [rows](Index first) { return lane_indices() < static_cast<std::int32_t>(rows - first); };
    float offsets[kTile];
    for (Index first = 0; first < rows; first += kLanes) {
      const Vec old_max = load(row_max + first);
      const Vec new_max = is_row(first) ? max(max_of_rows(scores + first * kTile, keys), old_max) : old_max;
      store(row_max + first, new_max);
      store(offsets + first, safe_max(new_max));
      store(row_scale + first, old_max - safe_max(new_max));
    }
    // In a loop of their own, these long chains of dependent instructions overlap.
    for (Index first = 0; first < rows; first += kLanes) store(row_scale + first, exp(load(row_scale + first)));
    for (Index first = 0; first < rows; first += kLanes) {
      Vec sums[kLanes];
      for (Index i = first; i < first + kLanes; i += kExpInterleave) {
        exponentiate(scores + i * kTile, i < rows ? keys : 0, offsets + i, sums + (i - first),
                     packs ? pack_buffer[i] : nullptr);
      }
      const Vec sum = is_row(first) ? reduce_rows<Reduction::kSum>(sums) : Vec{};
      store(row_sum + first, fused_multiply_add(load(row_sum + first), load(row_scale + first), sum));
    }
    return packs ? pack_buffer : Panel{scores, kTile};
  }

  // Merges in the state of the same rows over another split of the keys. A split that shows a row no key leaves that
  // row's bits as they are. Batch invariance needs one copy of this code, since the compiler may fuse its multiply-adds
  // in either order.
  __attribute__((noinline)) void merge(const OnlineSoftmax& other, Index rows, Index value_dim) const {
    for (Index first = 0; first < rows; first += kLanes) {
      const Vec this_max = load(row_max + first), other_max = load(other.row_max + first),
                new_max = max(this_max, other_max);
      const Vec this_scale = exp(this_max - safe_max(new_max)), other_scale = exp(other_max - safe_max(new_max));
      store(row_max + first, new_max);
      store(row_sum + first, load(row_sum + first) * this_scale + load(other.row_sum + first) * other_scale);
      for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
        const auto blend = [a = this_scale[i - first], b = other_scale[i - first]](float* own, const float* others) {
          store(own, load(own) * a + load(others) * b);
        };
        for (Index d = 0; d < value_dim; d += kLanes) blend(output_accumulator[i] + d, other.output_accumulator[i] + d);
        if (rounded_sums.data) blend(rounded_sums[i], other.rounded_sums[i]);
      }
    }
  }

 private:
  // Returns the maximum of each of kLanes rows, one in each lane.
  static ALWAYS_INLINE Vec max_of_rows(const float* scores, Index keys) {
    Vec by_lane[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = load(scores + i * kTile);
    for (Index j = kLanes; j < keys; j += kLanes) {
      UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = max(by_lane[i], load(scores + i * kTile + j));
    }
    return reduce_rows<Reduction::kMax>(by_lane);
  }

  // Writes exp(score - offset) for kExpInterleave rows: as GEMM words to `words` if that is given, or else in place.
  // Each row gets a vector of partial sums in `sums`.
  static ALWAYS_INLINE void exponentiate(float* scores, Index keys, const float* offsets, Vec* sums,
                                         [[maybe_unused]] float* words) {
    Vec sum[kExpInterleave] = {}, offset[kExpInterleave];
    UNROLLED for (int i = 0; i < kExpInterleave; ++i) offset[i] = splat(offsets[i]);
    const auto compute = [&](Vec(&weights)[kExpInterleave], Index j) INLINE_LAMBDA {
      UNROLLED for (int i = 0; i < kExpInterleave; ++i) weights[i] = load(scores + i * kTile + j) - offset[i];
      exp_interleaved(weights);
      UNROLLED for (int i = 0; i < kExpInterleave; ++i) sum[i] += weights[i];
    };
    Index j = 0;
#ifdef JAX_ATTN_BF16_DOT
    for (; words && j < keys; j += 2 * kLanes) {
      Vec first[kExpInterleave], second[kExpInterleave] = {};
      compute(first, j);
      if (j + kLanes < keys) compute(second, j + kLanes);
      UNROLLED for (int i = 0; i < kExpInterleave; ++i)
          store(words + i * kTile + j / 2, concatenate(first[i], second[i]));
    }
#endif
    for (; j < keys; j += kLanes) {
      Vec weights[kExpInterleave];
      compute(weights, j);
      UNROLLED for (int i = 0; i < kExpInterleave; ++i) store(scores + i * kTile + j, weights[i]);
    }
    UNROLLED for (int i = 0; i < kExpInterleave; ++i) sums[i] = sum[i];
  }
};

// Finishes rows: adds the attention sink, normalises the output, and writes it with the softmax statistics.
class Epilogue {
 public:
  const TensorView output, remainder;

  explicit Epilogue(const Call& call)
      : output(call.output()),
        remainder(call.remainder()),
        call_(call),
        sinks_(call.array<float>("sinks", "bn")),
        row_max_(call.array<float>("row_max", "qnt")),
        row_sum_(call.array<float>("row_sum", "qnt")),
        max_logit_(call.array<float>("max_logit", "qnt")) {
    for (const char* name : {"row_max", "row_sum"}) call.require_present(name);
    require(!remainder.data || output.dtype != DType::kFloat32, "output_remainder", "needs an output of 16 bits");
  }

  // Whether `write` needs `OnlineSoftmax::rounded_sums`.
  bool needs_rounded_sums() const { return kElementsPerWord > 1 && remainder.data; }

  // Writes up to one tile of one head's queries. `scale` is an extra factor for the output, which is dropout's.
  void write(const OnlineSoftmax& softmax, Index example, Index head, Range queries, float scale = 1) const {
    const Index first = call_.query_index(example, head) + queries.begin;
    const float sink = sinks_ ? sinks_[call_.head_index(example, head)] : -kInfinity;
    float factors[kTile], corrections[kTile], rounded_sums[kTile];
    if (softmax.rounded_sums.data) write_row_sums(rounded_sums, softmax.rounded_sums, queries.size());
    for (Index i = 0; i < queries.size(); i += kLanes) {
      const Index remaining = queries.size() - i;
      const Vec key_sum = load_as_float(softmax.row_sum + i, remaining);
      const Ints is_empty = key_sum == 0.0f;
      const Vec key_max = is_empty ? splat(-kInfinity) : load_as_float(softmax.row_max + i, remaining);
      Vec row_max = is_empty ? Vec{} : key_max, row_sum = key_sum, key_weight = splat(1);
      for (Index lane = 0; sink != -kInfinity && lane < std::min<Index>(remaining, kLanes); ++lane) {
        const float own_max = key_max[lane], new_max = std::max(own_max, sink);
        row_max[lane] = new_max, key_weight[lane] = std::exp(own_max - new_max);
        row_sum[lane] = std::fma(key_sum[lane], key_weight[lane], std::exp(sink - new_max));
      }
      store(factors + i, is_empty ? Vec{} : scale * key_weight / row_sum);
      const Vec rounded_sum = softmax.rounded_sums.data ? load_as_float(rounded_sums + i, remaining) : key_sum;
      store(corrections + i, is_empty ? Vec{} : (key_sum - rounded_sum) / rounded_sum);
      store_from_float(row_max_ + first + i, row_max, remaining);
      store_from_float(row_sum_ + first + i, row_sum, remaining);
      if (max_logit_) store_from_float(max_logit_ + first + i, key_max, remaining);
    }
    const RowView rows = output.from(example, head, queries.begin);
    if (!remainder.data) return store_rows(rows, softmax.output_accumulator, queries.size(), factors);
    write_with_remainder(rows, remainder.from(example, head, queries.begin), softmax.output_accumulator, queries.size(),
                         factors, corrections);
  }

 private:
  // Writes the same output as `store_rows`, and a remainder such that output + remainder = from * factor * (1 +
  // correction). The correction renormalises a row by the sum of its rounded weights.
  static void write_with_remainder(RowView to, RowView remainders, Panel from, Index rows, const float* factors,
                                   const float* corrections) {
    const auto write_as = [=]<typename Element>(Element) {
      for (Index i = 0; i < rows; ++i) {
        const float factor = factors[i], correction = corrections[i];
        for (Index d = 0; d < to.width; d += kLanes) {
          const Vec exact = factor == 0 ? Vec{} : load(from[i] + d) * factor;
          const Halves rounded = narrow(exact, Element{});
          store_partial(to.row<Element>(i) + d, rounded, (to.width - d) * 2);
          store_partial(remainders.row<BFloat16>(i) + d,
                        narrow_fast(exact - widen(rounded, Element{}) + exact * correction), (to.width - d) * 2);
        }
      }
    };
    to.dtype == DType::kBFloat16 ? write_as(BFloat16{}) : write_as(Float16{});
  }

  const Call& call_;
  const float* const sinks_;
  float *const row_max_, *const row_sum_, *const max_logit_;
};

}  // namespace
}  // namespace jax_attn::cpu
