// The running softmax of the two forward kernels.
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

  void reset(Index rows) const {
    std::fill_n(largest, round_up(rows, kLanes), -kInfinity);
    std::fill_n(total, round_up(rows, kLanes), 0.0f);
    clear(mixed, rows);
  }

  void copy(const Softmax& other, Index rows) const {
    std::copy_n(other.largest, round_up(rows, kLanes), largest);
    std::copy_n(other.total, round_up(rows, kLanes), total);
    std::copy(other.mixed[0], other.mixed[rows], mixed.data);
  }

  // A sink is a first key that has no value.
  void start_with_sink(const Call& call, Index example, Index head, Index rows) const {
    if (!call.sinks) return;
    const float sink = call.sinks[call.head_index(example, head)];
    std::fill_n(largest, rows, sink);
    std::fill_n(total, rows, sink == -kInfinity ? 0.0f : std::exp(sink - sink));
  }

  // Turns a tile's scores into weights in place, and spoils its rows up to the next multiple of kChains. The caller
  // must multiply each row of `mixed` by its `decay`. A NaN score reaches the total.
  void absorb(float* scores, Index rows, Index keys, float* decay) const {
    for (Index first = 0; first < rows; first += kLanes, scores += kLanes * kTile) {
      const Index count = std::min<Index>(kLanes, rows - first);
      const auto is_row = lane_numbers() < static_cast<std::int32_t>(count);
      Vec by_lane[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = load(scores + i * kTile);
      for (Index j = kLanes; j < keys; j += kLanes) {
        UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = max(by_lane[i], load(scores + i * kTile + j));
      }
      const Vec before = load(largest + first);
      const Vec after = is_row ? max(reduce_each<Reduction::kMax>(by_lane), before) : before;
      float origins[kLanes];
      store(origins, origin_of(after));

      Vec sums[kLanes];
      for (Index i = 0; i < kLanes; i += kChains)
        exponentiate(scores + i * kTile, i < count ? keys : 0, origins + i, sums + i);
      const Vec shrink = exp(before - origin_of(after)), sum = reduce_each<Reduction::kSum>(sums);
      store(largest + first, after);
      store(total + first, load(total + first) * shrink + (is_row ? sum : Vec{}));
      store(decay + first, shrink);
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

  // Writes the results of up to a tile of one head's queries.
  void finish(const ForwardCall& call, Index example, Index head, Range queries) const {
    const Index first = call.head_index(example, head) * call.queries + queries.begin;
    float factors[kTile];
    for (Index i = 0; i < queries.size(); ++i) {
      const bool is_empty = total[i] == 0;
      factors[i] = is_empty ? 0 : 1 / total[i];
      call.row_max[first + i] = is_empty ? 0 : largest[i];
      call.log_sum[first + i] = is_empty ? -kInfinity : std::log(total[i]);
    }
    write_rows(call.output.from(example, head, queries.begin), mixed, queries.size(), factors);
  }

 private:
  // For kChains rows. Each one's sum is left spread over the lanes.
  static ALWAYS_INLINE void exponentiate(float* scores, Index keys, const float* origins, Vec* sums) {
    Vec origin[kChains], sum[kChains] = {}, weights[kChains];
    UNROLLED for (int i = 0; i < kChains; ++i) origin[i] = splat(origins[i]);
    for (Index j = 0; j < keys; j += kLanes) {
      UNROLLED for (int i = 0; i < kChains; ++i) weights[i] = load(scores + i * kTile + j) - origin[i];
      exp_each(weights);
      UNROLLED for (int i = 0; i < kChains; ++i) store(scores + i * kTile + j, weights[i]), sum[i] += weights[i];
    }
    UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = sum[i];
  }
};

}  // namespace
}  // namespace jax_attn::cpu
