// The backward pass of sparse attention.
//
// A *step* is one query with up to a tile of the heads of one group. A work item has a few consecutive steps, and two
// phases. First it computes each step's dQ, and keeps its P and dS. Then it adds to dK and dV, which any other item may
// also add to. For that it goes through the shares of the keys in turn, each after the item before it has finished that
// share. So every key's gradient is summed in the order of the steps, whatever the threads and the items' size.
#pragma once

#include "cpu/kernels/gathered_gemm.h"
#include "cpu/kernels/key_lists.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/score_gradient.h"

namespace jax_attn::cpu {
namespace {

struct SparseBackwardCall {
  const BackwardCall& pass;
  const SparseCall sparse;
  // A group's heads are cut into so many `packs` of `pack_size`. A share has a tile of each list, if there are enough.
  const Index packs, pack_size, shares;

  explicit SparseBackwardCall(const BackwardCall& pass)
      : pass(pass),
        sparse(pass.call, pass.options),
        packs(ceil_div(pass.call.group_size(), kTile)),
        pack_size(ceil_div(pass.call.group_size(), packs)),
        shares(std::clamp<Index>(std::min(sparse.capacity / kTile, pass.call.indices.width), 1,
                                 VisibleKeyLists::kMostShares)) {}

  // The steps of one key head, over all the examples that share it.
  Index steps() const { return std::ssize(pass.gradients.sharing_examples.of(0)) * pass.call.queries * packs; }

  TileRows rows_of(Index key_example, Index key_head, Index step) const {
    const Index group = pass.call.group_size(), queries = pass.call.queries;
    return {pass.gradients.sharing_examples.of(key_example)[step / packs / queries],
            (nth_interval(step % packs, pack_size) & Range{0, group}) + key_head * group, step / packs % queries};
  }

  // How much memory a work item needs for each step.
  Index bytes_per_step() const {
    return 4 * words_for(pack_size) * (2 * sparse.capacity + pass.call.key.width + pass.call.value.width);
  }
};

class SparseBackwardItem {
 public:
  SparseBackwardItem(const SparseBackwardCall& plan, Index key_example, Index key_head, Range steps, Scratch& scratch)
      : plan_(plan),
        pass_(plan.pass),
        call_(pass_.call),
        key_example_(key_example),
        key_head_(key_head),
        steps_(steps),
        words_(words_for(plan.pack_size)),
        lists_(plan.sparse, steps.size(), plan.shares, scratch),
        kept_weights_(Panel::allocate(scratch, steps.size() * words_, plan.sparse.capacity + kLanes)),
        kept_d_scores_(Panel::allocate(scratch, steps.size() * words_, plan.sparse.capacity + kLanes)),
        kept_queries_(Panel::allocate(scratch, steps.size() * words_, call_.key.width)),
        kept_d_outputs_(Panel::allocate(scratch, steps.size() * words_, call_.value.width)),
        queries_(call_.key.width, scratch),
        d_outputs_(call_.value.width, scratch),
        keys_(call_.key, scratch),
        values_(call_.value, scratch),
        d_queries_(Panel::allocate(scratch, kTile, call_.key.width)),
        weights_(Panel::allocate_tile(scratch)),
        d_scores_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        spare_row_(scratch.allocate(round_up(std::max(call_.key.width, call_.value.width), kLanes))),
        destinations_(
            scratch.allocate<float*>(2 * steps.size() * (plan.sparse.capacity + kScatteredRows) + kScatterLookAhead)),
        gradient_(pass_, pass_.gradients.d_bias, learned_sums_, scratch) {}

  void run(const Progress* earlier, Progress& own) {
    for (Index list = 0; list < steps_.size(); ++list)
      lists_.append(rows_of(list).example, key_head_, rows_of(list).queries.begin);
    push(lists_.first_tile(0));
    for (Index list = 0; list < steps_.size(); ++list) differentiate_scores(list);
    for (Index share = 0; share < plan_.shares; ++share) {
      if (earlier) earlier->wait_for(share + 1);
      add_to_key_gradients(share);
      own.reach(share + 1);
    }
  }

 private:
  TileRows rows_of(Index list) const { return plan_.rows_of(key_example_, key_head_, steps_.begin + list); }
  float scale_of(const TileRows& rows) const { return pass_.options.score_transform.scale_of(rows.example); }

  // Makes these places the next tile of keys and values. All steps share those, whichever example they belong to.
  void push(Range places) {
    const Index example = rows_of(0).example;
    keys_.push(lists_.gather(call_.key, example, key_head_, places.begin), places.size());
    values_.push(lists_.gather(call_.value, example, key_head_, places.begin), places.size());
  }

  // The first phase, for one step.
  void differentiate_scores(Index list) {
    const TileRows rows = rows_of(list);
    const Index heads = rows.size(), first = lists_.places(list).begin;
    const TensorView& d_output = pass_.delta_inputs.d_output;
    queries_.pack(rows.in(call_.query), heads);
    d_outputs_.pack(rows.in(d_output), heads);
    pack_rhs(kept_queries_.from(list * words_), rows.in(call_.query), heads);
    pack_rhs(kept_d_outputs_.from(list * words_), rows.in(d_output), heads);
    softmax_.start(call_, pass_.statistics, pass_.delta_inputs, rows);
    clear(d_queries_, heads);
    const float scale = scale_of(rows);
    float factors[kTile];
    std::fill_n(factors, kTile, 1.0f);

    lists_.for_each_tile(list, [&](Range places, Range next) {
      const Index count = places.size();
      push(next);

      // S = Q K^T and dP = dO V^T, then P and dS in their place
      queries_.multiply(weights_, keys_, scale);
      d_outputs_.multiply(d_scores_, values_, 1);
      gradient_.apply(ListTile(rows.example, heads, count), softmax_, weights_, d_scores_);

      // dQ += dS K
      add_weighted_rows(d_queries_, factors, pack_along_keys(d_scores_, heads, count, pack_buffer_), heads, keys_);
      keep(kept_weights_.from(list * words_, places.begin - first), weights_, heads, count);
      keep(kept_d_scores_.from(list * words_, places.begin - first), d_scores_, heads, count);
    });
    if (!pass_.gradients.d_query_omits_scale) std::fill_n(factors, heads, scale);
    store_rows(rows.in(pass_.gradients.d_query), d_queries_, heads, factors);
  }

  // Packs a tile into `kept`, as the left operand of a GEMM that contracts the heads.
  static void keep(Panel kept, Panel tile, Index heads, Index keys) {
    if (pack_along_queries(tile, heads, keys, kept).data != kept.data) load_rows(kept, tile.as_rows(keys), heads);
  }

  // The second phase, for one share: dV += P^T dO and dK += dS^T Q. With latent values both add to the same rows, so
  // each step does both before the next begins.
  void add_to_key_gradients(Index share) {
    list_destinations(share);
    float** rows = destinations_;
    for (Index list = 0; list < steps_.size(); ++list) {
      const Range places = lists_.places(list, share);
      if (places.empty()) continue;
      const TileRows step = rows_of(list);
      const auto add = [&](Panel by_key, Panel by_feature, Index width, float scale) {
        add_to_rows(rows, places.size(), width, by_key.from(list * words_, places.begin - lists_.places(list).begin),
                    by_feature.from(list * words_), step.size(), scale);
        rows += round_up(places.size(), kScatteredRows);
      };
      add(kept_weights_, kept_d_outputs_, call_.value.width, 1);
      add(kept_d_scores_, kept_queries_, call_.key.width, scale_of(step));
    }
  }

  // Lists all the rows that a share's additions go to, so that the prefetches run on from one step to the next.
  void list_destinations(Index share) {
    float** rows = destinations_;
    for (Index list = 0, example = rows_of(0).example; list < steps_.size(); ++list) {
      const Range places = lists_.places(list, share);
      for (const TensorView* sums : {&pass_.gradients.d_value, &pass_.gradients.d_key}) {
        rows = list_rows(rows, lists_.gather(*sums, example, key_head_, places.begin), places.size(), spare_row_);
      }
    }
    std::fill_n(rows, kScatterLookAhead, spare_row_);
  }

  const SparseBackwardCall& plan_;
  const BackwardCall& pass_;
  const Call& call_;
  const Index key_example_, key_head_;
  const Range steps_;
  const Index words_;      // The rows that a step has in each of the panels that are kept.
  VisibleKeyLists lists_;  // One for each step.
  const Panel kept_weights_, kept_d_scores_, kept_queries_, kept_d_outputs_;
  InterleavedRows queries_, d_outputs_;
  GatheredTile keys_, values_;
  const Panel d_queries_, weights_, d_scores_, pack_buffer_;
  float* const spare_row_;  // It takes what is added beyond the end of a share.
  float** const destinations_;
  LearnedSums learned_sums_;
  SoftmaxGradient softmax_;
  ScoreGradient gradient_;
};

void run_sparse_backward(const BackwardCall& pass, const Workers& workers) {
  const Call& call = pass.call;
  const SparseBackwardCall plan(pass);
  const TensorView &d_key = pass.gradients.d_key, &d_value = pass.gradients.d_value;
  clear_floats(d_key.data, d_key.examples.count * d_key.example_stride / 4, workers);
  if (!call.is_latent) clear_floats(d_value.data, d_value.examples.count * d_value.example_stride / 4, workers);

  const double cost = plan.sparse.cost(5);
  const Index jobs = d_key.examples.count * call.key_heads;
  const BlockPartition blocks(plan.steps(), call.resident_bytes / plan.bytes_per_step(), jobs,
                              workers.threads_for(cost));
  std::vector<Progress> progress(jobs * blocks.count);
  workers.run(jobs * blocks.count, cost, [&](Index number, Scratch& scratch) {
    const ProgressGuard guard = {&progress[number]};
    const Index job = number / blocks.count, block = number % blocks.count;
    SparseBackwardItem(plan, job / call.key_heads, job % call.key_heads,
                       nth_interval(block, blocks.size) & Range{0, plan.steps()}, scratch)
        .run(block > 0 ? &progress[number - 1] : nullptr, progress[number]);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
