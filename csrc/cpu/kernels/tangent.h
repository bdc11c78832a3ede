// The tangent kernel: the derivative, along one direction or two, of each row's sums of weight * value and of weight.
// The statistics of the forward pass are held fixed, so there is no running maximum, and nothing to rescale.
//
// As in the forward kernel, a work item keeps a block of query tiles that share a key head, and the keys stream past.
// A patch takes five products along one direction, and ten along two; fewer where tangents are 0.
#pragma once

#include "cpu/kernels/planning.h"
#include "cpu/kernels/score_tangents.h"

namespace jax_attn::cpu {
namespace {

struct TangentCall {
  const Call& call;
  const Options options;
  const Statistics statistics;
  const Tangents tangents;
  const Sequence t_output;
  float* const t_log_sum_exp;

  TangentCall(const Call& call, const Workers& workers)
      : call(call),
        options(call, workers),
        statistics(call),
        tangents(call, 2),
        t_output(call.sequence("t_output", "btnv")),
        t_log_sum_exp(call.array<float>("t_log_sum_exp", "bnt")) {
    for (const char* name : {"t_output", "t_log_sum_exp"}) call.require_present(name);
  }
};

class TangentItem {
 public:
  TangentItem(const TangentCall& whole, const QueryBlock& block, Scratch& scratch)
      : whole_(whole),
        call_(whole.call),
        tangents_(whole.tangents),
        block_(block),
        band_(whole.options.masks.band_of(block.example)),
        queries_(panels_for(tangents_.query,
                            [&] { return Panel::take(scratch, block.rows(), words_for(call_.query.width)); })),
        keys_(panels_for(tangents_.key, [&] { return Panel::take_tile(scratch, transposed_rows(call_.key.width)); })),
        values_(panels_for(tangents_.value, [&] { return Panel::take(scratch, words_for(kTile), call_.value.width); })),
        mixed_(Panel::take(scratch, block.rows(), call_.value.width)),
        totals_(Panel::take(scratch, block.rows(), kLanes)),
        spare_(Panel::take_tile(scratch)),
        weights_(scratch.take<Weights>(block.size())),
        jet_(call_, whole.options, tangents_, scratch) {}

  void run() {
    for (Index number = 0; number < block_.size(); ++number) start(number);
    const Range seen = band_.keys_of(block_.queries()), key_tiles = pieces_of(seen, kTile);
    for (Index number = key_tiles.begin; number < key_tiles.end; ++number) {
      attend_to(piece(number, kTile) & band_.keys, piece(number + 1, kTile) & seen);
    }
    for (Index number = 0; number < block_.size(); ++number) finish(number);
  }

 private:
  void start(Index number) {
    const auto [head, all] = block_[number];
    const Range queries = all & band_.queries;
    for (Directions set = 0; set < kMostSets; ++set) {
      if (!queries_[set].data) continue;
      pack_by_features(queries_[set].from(number * kTile), tangents_.query[set].from(block_.example, head, all.begin),
                       queries.size());
    }
    weights_[number].start(call_, whole_.statistics, block_.example, head, queries);
    for (const Panel& sums : {mixed_, totals_}) clear(sums.from(number * kTile), kTile);
  }

  void finish(Index number) const {
    const auto [head, queries] = block_[number];
    float factors[kTile];
    std::fill_n(factors, kTile, whole_.options.dropout.survivor_scale());
    write_rows(whole_.t_output.from(block_.example, head, queries.begin), mixed_.from(number * kTile), queries.size(),
               factors);
    float* totals = whole_.t_log_sum_exp + call_.head_index(block_.example, head) * call_.queries + queries.begin;
    write_totals(totals, totals_.from(number * kTile), queries.size());
  }

  void attend_to(Range keys, Range next_keys) {
    bool is_packed = false;
    for (Index number = 0; number < block_.size(); ++number) {
      const auto [head, queries] = block_[number];
      whole_.options.masks.for_each_patch(band_, block_.example, head, queries & band_.queries, keys,
                                          [&](const Patch& patch) {
                                            if (!std::exchange(is_packed, true)) pack_keys(keys, next_keys);
                                            attend(patch, number);
                                          });
    }
  }

  void pack_keys(Range keys, Range next) {
    const Index example = block_.example, head = block_.key_head;
    for (Directions set = 0; set < kMostSets; ++set) {
      const Sequence &key = tangents_.key[set], &value = tangents_.value[set];
      if (key.data) pack_transposed(keys_[set], key.from(example, head, keys.begin), keys.size());
      if (value.data) pack_by_rows(values_[set], value.from(example, head, keys.begin), keys.size());
      lookahead_.expect(value, example, head, next);
      lookahead_.expect(key, example, head, next);
    }
  }

  void attend(const Patch& patch, Index number) {
    const Index rows = patch.queries.size(), keys = patch.keys.size();
    const Index row = number * kTile + patch.first_row(), column = patch.first_column();
    jet_.compute(patch, from(queries_, row), from(keys_, 0, column), lookahead_);
    weigh(weights_[number], {patch.first_row(), patch.first_row() + rows}, keys);
    // Summed as the product sees them, so that what the values have in common cancels when the output's part goes.
    add_to_totals(totals_.from(row), by_keys(jet_.scores[tangents_.all], rows, keys, spare_), rows, keys);
    for_each_term(tangents_.all, jet_.scores, from(values_, column / kPerWord), [&](Panel weights, Panel values) {
      whole_.options.dropout.drop(patch, weights);
      multiply(mixed_.from(row), as_is(by_keys(weights, rows, keys, spare_)), values, {rows, call_.value.width, keys},
               add(), lookahead_);
    });
  }

  // From the scores' jet to the weights'.
  void weigh(const Weights& weights, Range rows, Index keys) const {
    const auto [scores, first, second, mixed] = jet_.scores;
    if (!second.data) {
      return weights.recompute(scores.data, rows, keys, [=, first = first.data](Vec weight, Index i, Index j) {
        const Index at = i * kTile + j;
        store(first + at, weighted(weight, load(first + at)));
      });
    }
    weights.recompute(scores.data, rows, keys,
                      [=, first = first.data, second = second.data, mixed = mixed.data](Vec weight, Index i, Index j) {
                        const Index at = i * kTile + j;
                        const Vec a = load(first + at), b = load(second + at);
                        store(mixed + at, weighted(weight, a * b + load(mixed + at)));
                        store(first + at, weighted(weight, a));
                        store(second + at, weighted(weight, b));
                      });
  }

  const TangentCall& whole_;
  const Call& call_;
  const Tangents& tangents_;
  const QueryBlock block_;
  const Band band_;
  const Jet<Panel> queries_, keys_, values_;
  const Panel mixed_, totals_, spare_;  // A row of `totals_` is a vector of partial sums.
  Weights* const weights_;
  ScoreJet jet_;
  Lookahead lookahead_;
};

void run_tangent(const Call& call, const Workers& workers) {
  const TangentCall whole(call, workers);
  const Index directions = std::popcount(unsigned(whole.tangents.all));
  const Index row_words = (1 + directions) * words_for(call.query.width) + call.value.width + kLanes;
  const double cost =
      cost_of(call, call.batch, call.queries, call.keys, whole.options.masks.widest(), 2.5 * directions);
  for_each_query_block(call, workers, row_words, cost,
                       [&](const QueryBlock& block, Scratch& scratch) { TangentItem(whole, block, scratch).run(); });
}

}  // namespace
}  // namespace jax_attn::cpu
