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

  // Turns scores into weights in place. The caller must multiply each row of `mixed` by its `decay`.
  void absorb(Panel scores, Index rows, Index keys, float* decay) const {
    if (keys > kTile - kLanes) return absorb<kTile>(scores, rows, keys, decay);
    absorb<0>(scores, rows, keys, decay);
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
  // kKeys is the width of a whole tile, which unrolls the loops over it, or 0. A NaN score reaches the total.
  template <Index kKeys>
  void absorb(Panel scores, Index rows, Index any_keys, float* decay) const {
    const Index keys = kKeys ? kKeys : any_keys;
    for (Index first = 0; first < rows; first += kLanes) {
      const Index count = std::min<Index>(kLanes, rows - first);
      Vec by_lane[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        Vec most = splat(-kInfinity);
        if (i < count) {
          most = load(scores[first + i]);
          for (Index j = kLanes; j < keys; j += kLanes) most = max(load(scores[first + i] + j), most);
        }
        by_lane[i] = most;
      }
      const Vec before = load(largest + first), after = max(reduce_each<Reduction::kMax>(by_lane), before);
      float origins[kLanes];
      store(origins, origin_of(after));

      for (Index i = 0; i < kLanes; ++i) {
        Vec sum{};
        if (i < count) {
          float* row = scores[first + i];
          const Vec origin = splat(origins[i]);
          for (Index j = 0; j < keys; j += kLanes) {
            const Vec weight = exp(load(row + j) - origin);
            store(row + j, weight);
            sum = j == 0 ? weight : sum + weight;
          }
        }
        by_lane[i] = sum;
      }
      const Vec shrink = exp(before - origin_of(after));
      store(largest + first, after);
      store(total + first, load(total + first) * shrink + reduce_each<Reduction::kSum>(by_lane));
      store(decay + first, shrink);
    }
  }
};

}  // namespace
}  // namespace jax_attn::cpu
