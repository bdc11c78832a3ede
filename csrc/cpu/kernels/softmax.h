// The running softmax of the forward kernels, and their epilogue.
#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// What scores are measured from. Subtracting comes before any multiplication, so a bias of -3e38 does not overflow.
ALWAYS_INLINE Vec origin_of(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

// For each row, over the keys so far: the largest score, the sum of exp(score - largest), and the values summed with
// those weights. Statistics are handled a vector of rows at a time, and may be rewritten, unchanged, up to the next
// one.
struct Softmax {
  float *largest, *total;
  Panel mixed;

  static Softmax take(Scratch& scratch, Index rows, Index value_dim) {
    return {scratch.take(rows), scratch.take(rows), Panel::take(scratch, rows, value_dim)};
  }

  Softmax from(Index row) const { return {largest + row, total + row, mixed.from(row)}; }

  void reset_statistics(Index rows) const {
    std::fill_n(largest, round_up(rows, kLanes), -kInfinity);
    std::fill_n(total, round_up(rows, kLanes), 0.0f);
  }

  void reset(Index rows) const { reset_statistics(rows), clear(mixed, rows); }

  void copy(const Softmax& other, Index rows) const {
    std::copy_n(other.largest, round_up(rows, kLanes), largest);
    std::copy_n(other.total, round_up(rows, kLanes), total);
    std::copy(other.mixed[0], other.mixed[rows], mixed.data);
  }

  // Turns a tile's scores into weights in place, and spoils its rows up to the next multiple of kChains. The caller
  // must multiply each row of `mixed` by its `decay`. A NaN score reaches the total.
  void absorb(float* scores, Index rows, Index keys, float* decay) const {
    const auto is_row = [rows](Index first) { return lane_numbers() < static_cast<std::int32_t>(rows - first); };
    float origins[kTile];
    for (Index first = 0; first < rows; first += kLanes) {
      const Vec before = load(largest + first);
      const Vec after = is_row(first) ? max(largest_of_each(scores + first * kTile, keys), before) : before;
      store(largest + first, after);
      store(origins + first, origin_of(after));
      store(decay + first, exp(before - origin_of(after)));
    }
    for (Index first = 0; first < rows; first += kLanes) {
      Vec sums[kLanes];
      for (Index i = first; i < first + kLanes; i += kChains)
        exponentiate(scores + i * kTile, i < rows ? keys : 0, origins + i, sums + (i - first));
      const Vec sum = is_row(first) ? reduce_each<Reduction::kSum>(sums) : Vec{};
      store(total + first, load(total + first) * load(decay + first) + sum);
    }
  }

  // Takes in the same rows' state over other keys.
  void merge(const Softmax& other, Index rows, Index value_dim) const {
    for (Index first = 0; first < rows; first += kLanes) {
      const Vec mine = load(largest + first), theirs = load(other.largest + first), both = max(mine, theirs);
      const Vec my_decay = exp(mine - origin_of(both)), their_decay = exp(theirs - origin_of(both));
      store(largest + first, both);
      store(total + first, load(total + first) * my_decay + load(other.total + first) * their_decay);
      for (Index i = first; i < std::min(first + kLanes, rows); ++i) {
        for (Index d = 0; d < value_dim; d += kLanes) {
          store(mixed[i] + d,
                load(mixed[i] + d) * my_decay[i - first] + load(other.mixed[i] + d) * their_decay[i - first]);
        }
      }
    }
  }

 private:
  // Of kLanes rows.
  static ALWAYS_INLINE Vec largest_of_each(const float* scores, Index keys) {
    Vec by_lane[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = load(scores + i * kTile);
    for (Index j = kLanes; j < keys; j += kLanes) {
      UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = max(by_lane[i], load(scores + i * kTile + j));
    }
    return reduce_each<Reduction::kMax>(by_lane);
  }

  // For kChains rows. Each one's sum is left spread over the lanes.
  static ALWAYS_INLINE void exponentiate(float* scores, Index keys, const float* origins, Vec* sums) {
    Vec sum[kChains] = {}, weights[kChains];
    for (Index j = 0; j < keys; j += kLanes) {
      UNROLLED for (int i = 0; i < kChains; ++i) weights[i] = load(scores + i * kTile + j) - origins[i];
      exp_each(weights);
      UNROLLED for (int i = 0; i < kChains; ++i) store(scores + i * kTile + j, weights[i]), sum[i] += weights[i];
    }
    UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = sum[i];
  }
};

// The end of a row: its sink, its statistics and its output.
class Epilogue {
  std::vector<Index> output_origins_;

 public:
  const Sequence output, remainder;

  explicit Epilogue(const Call& call)
      : output(call.output(output_origins_)),
        remainder(call.remainder()),
        call_(call),
        sinks_(call.array<float>("sinks", "bn")),
        row_max_(call.array<float>("row_max", "qnt")),
        row_sum_(call.array<float>("row_sum", "qnt")),
        max_logit_(call.array<float>("max_logit", "qnt")) {
    for (const char* name : {"row_max", "row_sum"}) call.require_present(name);
    require(!remainder.data || output.dtype != DType::kFloat32, "output_remainder", "needs an output of 16 bits");
  }

  // For up to a tile of one head's queries. `scale` is a factor that the weights lacked when they met the values. If
  // they were rounded for that, `rounded_totals` are their sums.
  void write(const Softmax& softmax, Index example, Index head, Range queries, float scale = 1,
             const float* rounded_totals = nullptr) const {
    const Index first =
        call_.head_index(output.examples[example], head) * call_.queries + call_.first_row_of(example) + queries.begin;
    const float sink = sinks_ ? sinks_[call_.head_index(example, head)] : -kInfinity;
    float factors[kTile], shortfalls[kTile];
    for (Index i = 0; i < queries.size(); ++i) {
      const float total = softmax.total[i], key_max = total == 0 ? -kInfinity : softmax.largest[i];
      float row_max = total == 0 ? 0 : key_max, row_sum = total, key_weight = 1;
      if (sink != -kInfinity) {
        row_max = std::max(key_max, sink);
        key_weight = std::exp(key_max - row_max);
        row_sum = total * key_weight + std::exp(sink - row_max);
      }
      factors[i] = total == 0 ? 0 : scale * key_weight / row_sum;
      shortfalls[i] = rounded_totals && total != 0 ? (total - rounded_totals[i]) / rounded_totals[i] : 0;
      row_max_[first + i] = row_max, row_sum_[first + i] = row_sum;
      if (max_logit_) max_logit_[first + i] = key_max;
    }
    const Rows rows = output.from(example, head, queries.begin);
    if (!remainder.data) return write_rows(rows, softmax.mixed, queries.size(), factors);
    write_with_remainder(rows, remainder.from(example, head, queries.begin), softmax.mixed, queries.size(), factors,
                         shortfalls);
  }

 private:
  // The two add up to the rows of `from` times factor * (1 + shortfall). The output is what `write_rows` would give.
  static void write_with_remainder(Rows to, Rows remainders, Panel from, Index rows, const float* factors,
                                   const float* shortfalls) {
    const auto write_as = [=]<typename Element>(Element) {
      for (Index i = 0; i < rows; ++i) {
        const float factor = factors[i], shortfall = shortfalls[i];
        for (Index d = 0; d < to.width; d += kLanes) {
          const Vec exact = factor == 0 ? Vec{} : load(from[i] + d) * factor;
          const Halves rounded = narrow(exact, Element{});
          store_up_to(to.row<Element>(i) + d, rounded, (to.width - d) * 2);
          store_up_to(remainders.row<BFloat16>(i) + d,
                      narrow_roughly(exact - widen(rounded, Element{}) + exact * shortfall), (to.width - d) * 2);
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
