// The online softmax of the forward kernels, and their epilogue, which applies sinks and writes the results.
#pragma once

#include "attention/dropout.cuh"
#include "attention/query_rows.cuh"
#include "attention/rounded_sums.cuh"
#include "attention/score.cuh"

// Stores a warp's rows of the output, or of its remainder, directly from registers to global memory.
template <class Tensor, class Coords, class Output>
DEVICE void write_output(const Parameters& p, const Tensor& destination, QueryRows query_rows, int split,
                         const Coords& coords, const Output& output, int first_column = 0) {
  UNROLLED_FOR (int r = 0; r < Coords::kQueries; ++r) {
    const int query = coords.query(r);
    auto* row =
        row_pointer(destination, split_example(p, query_rows.example, split), coords.head(r), query_rows.first + query);
    store_global_row<Options::kValueDim>(row, query < query_rows.end, output, r, first_column);
  }
}

// The running maximum and sum of each of a thread's rows.
//
// The weights are rounded before they multiply V. Precise gradients need an output that is normalised by the sum of
// those rounded weights, as `OutputRemainder` in jax_attn/_problem/softmax.py explains. A float32 output is normalised
// that way directly. A 16-bit output uses the unrounded sum, and the difference goes into its remainder. Split
// TF32 does not round the weights.
template <class Coords>
class OnlineSoftmax {
  static constexpr int kRows = Coords::kQueries;

 public:
  DEVICE explicit OnlineSoftmax(const ScoreTransform& transform) : transform_(transform) {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) max_[r] = -kInfinity, sum_[r] = 0;
  }

  // Updates the running maxima and sums with a tile's scores, and turns the scores into unnormalised weights in place.
  DEVICE void update(typename Coords::Scores& scores) {
    float shift[kRows], largest_shift = 0;
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const float tile_max = quad_max(reduce(scores, r, [](float a, float b) { return fmaxf(a, b); }));
      const float new_max = fmaxf(max_[r], transform_.to_logit(tile_max));
      shift[r] = new_max == -kInfinity ? 0 : new_max;  // Avoids inf - inf in a fully masked row.
      correction_[r] = fast_exp2((max_[r] - shift[r]) * kLog2E);
      max_[r] = new_max;
      largest_shift = r == 0 ? fabsf(shift[r]) : fmaxf(largest_shift, fabsf(shift[r]));
    }

    // One FMA can both scale a score and subtract the maximum, but its error grows with that maximum. So if any of the
    // warp's rows has a large maximum, the warp subtracts first. A batch-invariant row must not depend on the others,
    // and always does. So does split TF32, beside whose products that error would show.
    constexpr bool kNeverFuses = Options::kAdditive || Options::kBatchInvariant || Options::kSplitTf32;
    if (kNeverFuses || warp_any(largest_shift > Options::kLargestFusedShift)) {
      exponentiate(scores, [&](int r, float score) { return (transform_.to_logit(score) - shift[r]) * kLog2E; });
    } else {
      exponentiate(scores, [&](int r, float score) {
        return fmaf(score, transform_.deferred_scale() * kLog2E, shift[r] * -kLog2E);
      });
    }
  }

  // Adds the weights from the last `update`, rounded as for P V, to the rounded row sums. It must precede dropout.
  DEVICE void add_rounded_weights(const typename Coords::Scores& weights) {
    if constexpr (Options::kOutputRemainder || kRoundsToTf32) rounded_sums_.rescale_and_add(correction_, weights);
  }

  // Rescales the output accumulator to the maxima of the last `update`.
  template <class Output>
  DEVICE void rescale_output(Output& output) const {
    Output::for_each([&](int r, int c) { output.at(r, c) *= correction_[r]; });
  }

  // Normalises the output accumulator and writes the rows' maxima and sums. With split-KV, each split writes its own
  // partial results, and only the first counts the sink. A split that `is_final` needs no merge, and writes the merged
  // statistics instead.
  template <class Output>
  DEVICE void finalize(const Parameters& p, int example, int split, const Mask& mask, const Coords& coords,
                       Output& output, QueryRows query_rows, bool writes_statistics = true,
                       bool is_final = false) const {
    const int result_example = split_example(p, query_rows.example, split);
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const int head = coords.head(r), query = coords.query(r);
      const float sum = quad_sum(sum_[r]);
      const bool saw_keys = query < mask.query_length && sum != 0;
      const float key_max = saw_keys ? max_[r] : -kInfinity;

      float row_max = saw_keys ? key_max : 0, total = saw_keys ? sum : 0, key_weight = 1;
      if constexpr (Options::kSinks) {
        const float sink = split == 0 ? p.sinks[head_offset(p, example, head)] : -kInfinity;
        if (sink != -kInfinity) {
          row_max = fmaxf(key_max, sink);
          key_weight = __expf(key_max - row_max);
          total = total * key_weight + __expf(sink - row_max);
        }
      }

      if (writes_statistics && query < query_rows.end && lane_column() == 0) {
        const int64 row = head_offset(p, result_example, head, p.queries) + query_rows.first + query;
        (is_final ? p.merged_row_max : p.row_max)[row] = row_max;
        (is_final ? p.merged_row_sum : p.row_sum)[row] = total;
        if constexpr (Options::kMaxLogit) (is_final ? p.merged_max_logit : p.max_logit)[row] = key_max;
      }
      if constexpr (kRoundsToTf32) key_weight *= __fdividef(sum, rounded_sums_.row_sum(r));
      const float factor = __fdividef(key_weight * dropout_scale(p), total);
      UNROLLED_FOR (int c = 0; c < Output::kThreadColumns; ++c) {
        output.at(r, c) = saw_keys ? output.at(r, c) * factor : 0;
      }
    }
  }

  // Overwrites the output accumulator with the output's remainder, and stores that. Call it after `finalize` and
  // `write_output`.
  template <class Output>
  DEVICE void write_remainder(const Parameters& p, QueryRows query_rows, int split, const Coords& coords,
                              Output& output, int first_column = 0) const {
    if constexpr (!Options::kOutputRemainder) return;
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const float sum = quad_sum(sum_[r]), rounded_sum = rounded_sums_.row_sum(r);
      const float relative_correction = rounded_sum > 0 ? __fdividef(sum - rounded_sum, rounded_sum) : 0;
      UNROLLED_FOR (int c = 0; c < Output::kThreadColumns; ++c) {
        float& x = output.at(r, c);
        // A split's partial output is stored in float32, so it has no rounding to undo.
        x = fmaf(x, relative_correction, Tiles::kSplitKv ? 0 : rounding_remainder<Element>(x));
      }
    }
    write_output(p, p.output_remainder, query_rows, split, coords, output, first_column);
  }

 private:
  template <class Exponent>
  DEVICE void exponentiate(typename Coords::Scores& scores, Exponent exponent) {
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      UNROLLED_FOR (int c = 0; c < Coords::kKeys; ++c) scores.at(r, c) = fast_exp2(exponent(r, scores.at(r, c)));
      sum_[r] = fmaf(sum_[r], correction_[r], reduce(scores, r, [](float a, float b) { return a + b; }));
    }
  }

  // Four independent chains hide the arithmetic's latency.
  template <class Combine>
  static DEVICE float reduce(const typename Coords::Scores& scores, int r, Combine combine) {
    float chains[4];
    UNROLLED_FOR (int c = 0; c < Coords::kKeys; ++c) {
      chains[c % 4] = c < 4 ? scores.at(r, c) : combine(chains[c % 4], scores.at(r, c));
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }

  const ScoreTransform& transform_;
  float max_[kRows];         // Includes the deferred scale.
  float sum_[kRows];         // Over this lane's columns only. The quad reduces it once, in the epilogue.
  float correction_[kRows];  // exp(old maximum - new maximum), from the last `update`.
  RoundedRowSums<typename Coords::Scores> rounded_sums_;  // Optimised away in kernels that do not use it.
};
