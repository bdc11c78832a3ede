// The online softmax of the forward kernels, and their epilogue: a row's sink, statistics and output.
#pragma once

#include "attention/dropout.cuh"
#include "attention/rounded_sums.cuh"
#include "attention/rows.cuh"
#include "attention/score.cuh"

// Writes finished rows straight from the registers, to the output or to its remainder.
template <class Tensor, class P, class Output>
DEVICE void write_output(const Parameters& p, const Tensor& to, OwnRows own, int split, const P& place,
                         const Output& output, int first_column = 0) {
  UNROLLED_FOR (int r = 0; r < P::kQueries; ++r) {
    const int query = place.query(r);
    auto* row = row_of(to, slot_of(p, own.example, split), place.head(r), own.first + query);
    write_row<Options::kValueDim>(row, query < own.end, output, r, first_column);
  }
}

// The running maximum and sum of each of a thread's rows. P is the `Place` of a tile's scores.
//
// The weights are rounded before they multiply V. Precise gradients need an output that is divided by the sum of those
// rounded weights, as `OutputRemainder` in jax_attn/_problem/softmax.py explains. A float32 output is itself divided
// so, and a 16-bit one leaves the difference to its remainder.
template <class P>
class Softmax {
  static constexpr int kRows = P::kQueries;

 public:
  DEVICE explicit Softmax(const Score& score) : score_(score) {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) max_[r] = -kInfinity, sum_[r] = 0;
  }

  // Turns a tile's scores into unnormalised weights.
  DEVICE void absorb(typename P::Scores& scores) {
    float shift[kRows], farthest = 0;
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const float tile_max = quad_max(reduce(scores, r, [](float a, float b) { return fmaxf(a, b); }));
      const float new_max = fmaxf(max_[r], score_.natural(tile_max));
      shift[r] = new_max == -kInfinity ? 0 : new_max;  // A row that has seen nothing must not form inf - inf.
      decay_[r] = fast_exp2((max_[r] - shift[r]) * kLog2E);
      max_[r] = new_max;
      farthest = r == 0 ? fabsf(shift[r]) : fmaxf(farthest, fabsf(shift[r]));
    }

    // One FMA can scale a score and shift it, but is then off by a rounding of the shift. A warp that meets a row where
    // that would show subtracts first.
    if (Options::kAdditive || any_lane(farthest > Options::kLargestFusedShift)) {
      exponentiate(scores, [&](int r, float score) { return (score_.natural(score) - shift[r]) * kLog2E; });
    } else {
      exponentiate(scores, [&](int r, float score) { return fmaf(score, score_.unit() * kLog2E, shift[r] * -kLog2E); });
    }
  }

  // Adds the weights of the last `absorb` as the product with V will see them, before any are dropped.
  DEVICE void sum_rounded(const typename P::Scores& weights) {
    if constexpr (Options::kOutputRemainder || kTf32) rounded_sums_.rescale_and_add(decay_, weights);
  }

  // Brings what was accumulated before the last `absorb` to the new maxima.
  template <class Output>
  DEVICE void rescale(Output& output) const {
    Output::for_each([&](int r, int c) { output.at(r, c) *= decay_[r]; });
  }

  // The epilogue: normalises the output and writes the rows' statistics. With split-KV each split has a slot of its
  // own, and the first counts the sink.
  template <class Output>
  DEVICE void finish(const Parameters& p, int example, int split, const Mask& mask, const P& place, Output& output,
                     OwnRows own, bool writes_statistics = true) const {
    const int slot = slot_of(p, own.example, split);
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const int head = place.head(r), query = place.query(r);
      const float sum = quad_sum(sum_[r]);
      const bool saw_keys = query < mask.query_length && sum != 0;
      const float key_max = saw_keys ? max_[r] : -kInfinity;

      float row_max = saw_keys ? key_max : 0, total = saw_keys ? sum : 0, key_weight = 1;
      if constexpr (Options::kSinks) {
        const float sink = split == 0 ? p.sinks[head_start(p, example, head)] : -kInfinity;
        if (sink != -kInfinity) {
          row_max = fmaxf(key_max, sink);
          key_weight = __expf(key_max - row_max);
          total = total * key_weight + __expf(sink - row_max);
        }
      }

      if (writes_statistics && query < own.end && lane_column() == 0) {
        const int64 row = head_start(p, slot, head, p.queries) + own.first + query;
        p.row_max[row] = row_max;
        p.row_sum[row] = total;
        if constexpr (Options::kMaxLogit) p.max_logit[row] = key_max;
      }
      if constexpr (kTf32) key_weight *= __fdividef(sum, rounded_sums_.of(r));
      const float factor = __fdividef(key_weight * survivor_scale(p), total);
      UNROLLED_FOR (int c = 0; c < Output::kThreadColumns; ++c) {
        output.at(r, c) = saw_keys ? output.at(r, c) * factor : 0;
      }
    }
  }

  // After the `finish`ed output has been written: turns it into its remainder, and writes that.
  template <class Output>
  DEVICE void write_remainder(const Parameters& p, OwnRows own, int split, const P& place, Output& output,
                              int first_column = 0) const {
    if constexpr (!Options::kOutputRemainder) return;
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const float sum = quad_sum(sum_[r]), rounded_sum = rounded_sums_.of(r);
      const float shortfall = rounded_sum > 0 ? __fdividef(sum - rounded_sum, rounded_sum) : 0;
      UNROLLED_FOR (int c = 0; c < Output::kThreadColumns; ++c) {
        float& x = output.at(r, c);
        x = fmaf(x, shortfall, Tiles::kSplitKeys ? 0 : rounding_loss<Element>(x));  // A split's output is float32.
      }
    }
    write_output(p, p.output_remainder, own, split, place, output, first_column);
  }

 private:
  template <class Exponent>
  DEVICE void exponentiate(typename P::Scores& scores, Exponent exponent) {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      UNROLLED_FOR (int c = 0; c < P::kKeys; ++c) scores.at(r, c) = fast_exp2(exponent(r, scores.at(r, c)));
      sum_[r] = fmaf(sum_[r], decay_[r], reduce(scores, r, [](float a, float b) { return a + b; }));
    }
  }

  // Four independent chains hide the arithmetic's latency.
  template <class Combine>
  static DEVICE float reduce(const typename P::Scores& scores, int r, Combine combine) {
    float chains[4];
    UNROLLED_FOR (int c = 0; c < P::kKeys; ++c) {
      chains[c % 4] = c < 4 ? scores.at(r, c) : combine(chains[c % 4], scores.at(r, c));
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }

  const Score& score_;
  float max_[kRows];                              // In natural units.
  float sum_[kRows];                              // This lane's columns only: the quad adds up once, at the end.
  float decay_[kRows];                            // By how much the last tile shrank the earlier weights.
  RoundedSums<typename P::Scores> rounded_sums_;  // They take no registers where they are not needed.
};
