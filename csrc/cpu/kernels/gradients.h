// The inputs and outputs of a backward call, shared by all the backward kernels.
#pragma once

#include "cpu/kernels/softmax_gradient.h"

namespace jax_attn::cpu {
namespace {

void clear_floats(std::byte* floats, Index count, const Workers& workers) {
  constexpr Index kChunk = 1 << 18;
  constexpr double kCostOfElement = 24;
  workers.run(ceil_div(count, kChunk), kCostOfElement * count, [&](Index chunk, Scratch&) {
    const Range range = nth_interval(chunk, kChunk) & Range{0, count};
    std::fill_n(reinterpret_cast<float*>(floats) + range.begin, range.size(), 0.0f);
  });
}

// The call's examples, sorted into equal runs by the example of `d_key` that they add to.
class SharingExamples {
 public:
  SharingExamples(const Call& call, const TensorView& d_key)
      : examples_(call.batch), run_length_(call.batch / d_key.examples.count) {
    require(call.batch % d_key.examples.count == 0, "d_key", "has the wrong shape");
    std::iota(examples_.begin(), examples_.end(), 0);
    if (d_key.examples.indices)
      std::ranges::stable_sort(examples_, {}, [&](Index each) { return d_key.examples[each]; });
  }

  std::span<const Index> of(Index key_example) const {
    return std::span(examples_).subspan(key_example * run_length_, run_length_);
  }

 private:
  std::vector<Index> examples_;
  const Index run_length_;
};

// The gradient buffers. If several examples share their keys and values, one work item sums dK and dV over all of them.
struct Gradients {
  // With a traced scale, dQ is written without that factor, as `d_scaled_query`. Python derives both dQ and the scale's
  // gradient from it.
  const bool d_query_omits_scale;
  // In a sparse call the last two are `Call::key_sums`, and those of latent values are part of the keys'.
  const TensorView d_query, d_key, d_value;
  TensorView d_query_sums;       // dQ's float32 accumulator: `d_query` itself if that is float32, else a workspace.
  const ScoreMatrixView d_bias;  // float32. If it is broadcast over the queries, it has all B x N matrices.
  // [B,N,S]: the ALiBi slopes' gradient, with a term for each key so that no work item waits for another.
  float* const d_slopes_by_key;
  const Program score_vjp;  // Backpropagates dS through the `score_mod`, and to the arrays that it reads.
  const SharingExamples sharing_examples;

  Gradients(const Call& call, unsigned program_tiles)
      : d_query_omits_scale(call.tensor("d_scaled_query", "btnd").data),
        d_query(call.tensor(d_query_omits_scale ? "d_scaled_query" : "d_query", "btnd")),
        d_key(call.is_sparse() ? call.key_sums("d_key", call.key.width) : call.tensor("d_key", "bskd")),
        d_value(!call.is_sparse() ? call.tensor("d_value", "bskv")
                : call.is_latent  ? d_key
                                  : call.key_sums("d_value", call.value.width)),
        d_query_sums(d_query),
        d_bias(call.score_matrix("d_bias", false)),
        d_slopes_by_key(call.array<float>("d_slopes_by_key", "bns")),
        score_vjp(call, "change_gradients", {program_tiles, true}),
        sharing_examples(call, d_key) {
    require(d_query.data, "d_query", "is missing");
    require(d_key.data, "d_key", "is missing"), require(d_value.data, "d_value", "is missing");
    if (d_query.dtype != DType::kFloat32 && !call.is_sparse()) d_query_sums = call.workspace();
    require(!d_bias || (d_bias.dtype == DType::kFloat32 && d_bias.keys == call.keys), "d_bias", "has the wrong type");
  }

  // Zeroes the gradients that kernels accumulate into.
  void clear_sums(const Call& call, const Workers& workers) const {
    if (d_slopes_by_key) clear_floats(reinterpret_cast<std::byte*>(d_slopes_by_key), call.size_of("bns"), workers);
    if (d_bias) clear_floats(d_bias.data, d_bias.elements(), workers);
    for (const OperandTable& sums : score_vjp.gradients) {
      if (sums) clear_floats(sums.data, sums.examples * sums.heads * sums.entries, workers);
    }
  }
};

// The read-only state that all work items of a backward call share.
struct BackwardCall {
  const Call& call;
  const ScoreOptions options;
  const SoftmaxStatistics statistics;
  const DeltaInputs delta_inputs;
  const Gradients gradients;

  BackwardCall(const Call& call, const Workers& workers, unsigned program_tiles)
      : call(call), options(call, workers), statistics(call), delta_inputs(call), gradients(call, program_tiles) {}
};

void add_to_bias_gradient(const ScoreMatrixView& d_bias, const Subtile& subtile, Panel d_scores) {
  const RowView sums =
      d_bias.from(d_bias.matrix_of(subtile.example, subtile.head), subtile.queries.begin, subtile.keys);
  const Index rows = subtile.queries.size(), rows_per_sum = sums.stride == 0 ? rows : 1;
  for (Index first = 0; first < rows; first += rows_per_sum) {
    for (Index j = 0; j < sums.width; j += kLanes) {
      Vec sum{};
      for (Index i = first; i < first + rows_per_sum; ++i) sum += load(d_scores[i] + j);
      float* to = sums.row<float>(first) + j;
      store_from_float(to, load_as_float(to, sums.width - j) + sum, sums.width - j);
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
