// What a backward call reads and writes, whichever kernel serves it.
#pragma once

#include "cpu/kernels/softmax_gradient.h"

namespace jax_attn::cpu {
namespace {

void clear_floats(std::byte* floats, Index count, const Workers& workers) {
  constexpr Index kChunk = 1 << 18;
  constexpr double kCostOfElement = 24;
  workers.run(ceil_div(count, kChunk), kCostOfElement * count, [&](Index chunk, Scratch&) {
    const Range own = piece(chunk, kChunk) & Range{0, count};
    std::fill_n(reinterpret_cast<float*>(floats) + own.begin, own.size(), 0.0f);
  });
}

// Where the gradients go. Where several examples share one of `d_key` and `d_value`, one item sums over them all.
struct Gradients {
  // With a traced scale it is `d_scaled_query`, which lacks that factor: the scale's own gradient is made from it.
  const bool omits_scale;
  const Sequence d_query, d_key, d_value;
  Sequence d_query_sums;          // float32, for partial sums: `d_query` itself if that is float32, else a workspace.
  const PerScore d_bias;          // float32. If it has one row for all queries, then it has all B x N matrices.
  float* const d_slopes_by_key;   // [B,N,S]. With a sum for each key, no item waits for another.
  const Program through_changes;  // From a score's gradient back, also to those of the operands that are learned.
  std::vector<Index> readers;     // The call's examples, in equal runs for each example of `d_key`.

  Gradients(const Call& call, unsigned program_tiles)
      : omits_scale(call.sequence("d_scaled_query", "btnd").data),
        d_query(call.sequence(omits_scale ? "d_scaled_query" : "d_query", "btnd")),
        d_key(call.sequence("d_key", "bskd")),
        d_value(call.sequence("d_value", "bskv")),
        d_query_sums(d_query),
        d_bias(call.per_score("d_bias", false)),
        d_slopes_by_key(call.array<float>("d_slopes_by_key", "bns")),
        through_changes(call, "change_gradients", {program_tiles, true}) {
    require(d_query.data, "d_query", "is missing");
    for (const char* name : {"d_key", "d_value"}) call.require_present(name);
    if (d_query.dtype != DType::kFloat32) {
      call.require_present("workspace");
      const Index row = d_query.width * bytes_of(DType::kFloat32), head = call.queries * row;
      auto* sums = reinterpret_cast<std::byte*>(call.array<float>("workspace", "bntd"));
      d_query_sums = {sums, DType::kFloat32, d_query.width, call.heads * head, row, head};
    }
    require(!d_bias || (d_bias.dtype == DType::kFloat32 && d_bias.keys == call.keys), "d_bias", "has the wrong type");
    require(call.batch % d_key.examples.count == 0, "d_key", "has the wrong shape");
    readers.resize(call.batch);
    std::iota(readers.begin(), readers.end(), 0);
    if (d_key.examples.of_call) std::ranges::stable_sort(readers, {}, [&](Index each) { return d_key.examples[each]; });
  }

  std::span<const Index> readers_of(Index key_example) const {
    const Index count = std::ssize(readers) / d_key.examples.count;
    return std::span(readers).subspan(key_example * count, count);
  }

  // Those that kernels add to.
  void clear_sums(const Call& call, const Workers& workers) const {
    if (d_slopes_by_key)
      clear_floats(reinterpret_cast<std::byte*>(d_slopes_by_key), call.batch * call.heads * call.keys, workers);
    if (d_bias) clear_floats(d_bias.data, d_bias.elements(), workers);
    for (const Table& sums : through_changes.gradients) {
      if (sums) clear_floats(sums.data, sums.examples * sums.heads * sums.entries, workers);
    }
  }
};

// What all work items have in common.
struct BackwardCall {
  const Call& call;
  const Options options;
  const Statistics statistics;
  const RowSources rows;
  const Gradients gradients;

  BackwardCall(const Call& call, const Workers& workers, unsigned program_tiles)
      : call(call), options(call, workers), statistics(call), rows(call), gradients(call, program_tiles) {}
};

void add_to_bias_gradient(const PerScore& d_bias, const Patch& patch, Panel amounts) {
  const Rows sums = d_bias.from(d_bias.matrix_of(patch.example, patch.head), patch.queries.begin, patch.keys);
  const Index rows = patch.queries.size(), together = sums.stride == 0 ? rows : 1;
  for (Index first = 0; first < rows; first += together) {
    for (Index j = 0; j < sums.width; j += kLanes) {
      Vec sum{};
      for (Index i = first; i < first + together; ++i) sum += load(amounts[i] + j);
      float* to = sums.row<float>(first) + j;
      write(to, read(to, sums.width - j) + sum, sums.width - j);
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
