// The backward pass of sparse attention.
//
// A *step* is one query with up to a tile of the heads of one group. A work item has a few consecutive steps, and two
// phases. First it computes each step's dQ, and keeps its P and dS. Then it adds to dK and dV, which any other item may
// also add to. For that it goes through the shares of the keys in turn, each after the item before it has finished that
// share. So every key's gradient is summed in the order of the steps, whatever the threads and the items' size.
#pragma once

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
        shares(
            std::clamp<Index>(std::min(sparse.capacity / kTile, pass.call.indices.width), 1, KeyLists::kMostShares)) {}

  // The steps of one key head, over all the examples that share it.
  Index steps() const { return std::ssize(pass.gradients.examples_sharing(0)) * pass.call.queries * packs; }

  TileRows rows_of(Index key_example, Index key_head, Index step) const {
    const Index group = pass.call.group_size(), queries = pass.call.queries;
    return {pass.gradients.examples_sharing(key_example)[step / packs / queries],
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
        queries_(Panel::allocate(scratch, kTile + kSpareRows, words_for(call_.key.width))),
        d_outputs_(Panel::allocate(scratch, kTile + kSpareRows, words_for(call_.value.width))),
        transposed_(Panel::allocate_tile(scratch, transposed_rows(std::max(call_.key.width, call_.value.width)))),
        key_rows_(Panel::allocate(scratch, words_for(kTile), call_.key.width)),
        d_queries_(Panel::allocate(scratch, kTile, call_.key.width)),
        weights_(Panel::allocate_tile(scratch)),
        d_scores_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        gradient_(pass_, pass_.gradients.d_bias, learned_sums_, scratch) {}

  void run(const Progress* earlier, Progress& own) {
    for (Index list = 0; list < steps_.size(); ++list)
      lists_.append(rows_of(list).example, key_head_, rows_of(list).queries.begin);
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
  RowView gather(const TensorView& source, Index example, Range places) const {
    return source.at(example, key_head_, lists_.slots() + places.begin);
  }

  // The first phase, for one step.
  void differentiate_scores(Index list) {
    const TileRows rows = rows_of(list);
    const Index heads = rows.size(), first = lists_.places(list).begin;
    const TensorView& d_output = pass_.delta_inputs.d_output;
    pack_lhs(queries_, rows.in(call_.query), heads);
    pack_lhs(d_outputs_, rows.in(d_output), heads);
    pack_rhs(kept_queries_.from(list * words_), rows.in(call_.query), heads);
    pack_rhs(kept_d_outputs_.from(list * words_), rows.in(d_output), heads);
    softmax_.start(call_, pass_.statistics, pass_.delta_inputs, rows);
    clear(d_queries_, heads);

    lists_.for_each_tile(list, [&](Range places, Range next) {
      const Index count = places.size();
      const RowView keys = gather(call_.key, rows.example, places), values = gather(call_.value, rows.example, places);
      if (!next.empty() && !call_.is_latent) prefetcher_.enqueue(gather(call_.value, rows.example, next), next.size());
      if (!next.empty()) prefetcher_.enqueue(gather(call_.key, rows.example, next), next.size());

      // S = Q K^T and dP = dO V^T, then P and dS in their place
      multiply_transposed(weights_, queries_, heads, keys, count, scale_of(rows), true);
      pack_rhs(key_rows_, keys, count);
      multiply_transposed(d_scores_, d_outputs_, heads, values, count, 1, !call_.is_latent);
      gradient_.apply(ListTile(rows.example, heads, count), softmax_, weights_, d_scores_);

      // dQ += dS K
      gemm(d_queries_, untransposed(pack_along_keys(d_scores_, heads, count, pack_buffer_)), key_rows_,
           {heads, call_.key.width, count}, add(pass_.gradients.d_query_omits_scale ? 1 : scale_of(rows)), prefetcher_);
      keep(kept_weights_.from(list * words_, places.begin - first), weights_, heads, count);
      keep(kept_d_scores_.from(list * words_, places.begin - first), d_scores_, heads, count);
      prefetcher_.issue_all();
    });
    store_rows(rows.in(pass_.gradients.d_query), d_queries_, heads);
  }

  // result = scale * lhs @ source^T, rounded exactly as the forward pass rounds Q K^T. Unless `is_new`, `source` has
  // the first features of the last call's.
  void multiply_transposed(Panel result, Panel lhs, Index rows, RowView source, Index count, float scale, bool is_new) {
    if (uses_skinny_qk(call_, 1)) return skinny_qk_of_tile(result, lhs, rows, {source, count}, scale);
    if (is_new) pack_rhs_transposed(transposed_, source, count);
    gemm(result, untransposed(lhs), transposed_, {rows, count, source.width}, assign(scale), prefetcher_);
  }

  // Packs a tile into `kept`, as the left operand of a GEMM that contracts the heads.
  static void keep(Panel kept, Panel tile, Index heads, Index keys) {
    if (pack_along_queries(tile, heads, keys, kept).data != kept.data) load_rows(kept, tile.as_rows(keys), heads);
  }

  // The second phase, for one share: dV += P^T dO and dK += dS^T Q.
  void add_to_key_gradients(Index share) {
    add_to_sums(share, pass_.gradients.d_value, kept_weights_, kept_d_outputs_, call_.value.width, false);
    add_to_sums(share, pass_.gradients.d_key, kept_d_scores_, kept_queries_, call_.key.width, true);
  }

  void add_to_sums(Index share, const TensorView& sums, Panel by_key, Panel by_feature, Index width, bool is_scaled) {
    const RowView all = sums.from(rows_of(0).example, key_head_, 0);
    for (Index list = 0; list < steps_.size(); ++list) {
      const TileRows rows = rows_of(list);
      const Range places = lists_.places(list, share);
      const Index first = lists_.places(list).begin;
      for (Index place = places.begin; place < places.end; place += kTile) {
        const Range tile = Range{place, place + kTile} & places;
        Range next = tile.end < places.end      ? Range{tile.end, places.end}
                     : list + 1 < steps_.size() ? lists_.places(list + 1, share)
                                                : Range{};
        if (!next.empty()) sums_prefetcher_.enqueue(gather(sums, rows.example, next), std::min(next.size(), kTile));
        gemm({all.row<float>(0), sums.width}, transposed(by_key.from(list * words_, place - first)),
             by_feature.from(list * words_), {tile.size(), width, rows.size()},
             scatter_add(lists_.slots() + place, is_scaled ? scale_of(rows) : 1), sums_prefetcher_);
        sums_prefetcher_.issue_all();
      }
    }
  }

  const SparseBackwardCall& plan_;
  const BackwardCall& pass_;
  const Call& call_;
  const Index key_example_, key_head_;
  const Range steps_;
  const Index words_;  // The rows that a step has in each of the panels that are kept.
  KeyLists lists_;     // One for each step.
  const Panel kept_weights_, kept_d_scores_, kept_queries_, kept_d_outputs_;
  const Panel queries_, d_outputs_, transposed_, key_rows_, d_queries_, weights_, d_scores_, pack_buffer_;
  LearnedSums learned_sums_;
  SoftmaxGradient softmax_;
  ScoreGradient gradient_;
  Prefetcher prefetcher_{getenv("AP") ? atoi(getenv("AP")) : 2},
      sums_prefetcher_{getenv("BP") ? atoi(getenv("BP")) : 1};
  [[maybe_unused]] GemmScope gemm_scope_;
};

void run_sparse_backward(const BackwardCall& pass, const Workers& workers) {
  const Call& call = pass.call;
  const SparseBackwardCall plan(pass);
  const TensorView &d_key = pass.gradients.d_key, &d_value = pass.gradients.d_value;
  clear_floats(d_key.data, d_key.examples.count * d_key.example_stride / 4, workers);
  if (!call.is_latent) clear_floats(d_value.data, d_value.examples.count * d_value.example_stride / 4, workers);

  const double cost = plan.sparse.cost(5);
  const Index jobs = d_key.examples.count * call.key_heads;
  const BlockPartition blocks(plan.steps(),
                              (getenv("RB") ? atoi(getenv("RB")) << 10 : call.resident_bytes) / plan.bytes_per_step(),
                              jobs, workers.threads_for(cost));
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
