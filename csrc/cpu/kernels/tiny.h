// Both passes for sequences so short that one would leave a tile nearly empty.
//
// A job is one key head of one example, and jobs go through the products together, one in each lane of a bundle. For
// all between the products, their scores are stacked in one tile, where each job has a patch as in any other kernel.
#pragma once

#include "cpu/kernels/bundles.h"
#include "cpu/kernels/patch_gradient.h"
#include "cpu/kernels/planning.h"
#include "cpu/kernels/softmax.h"

namespace jax_attn::cpu {
namespace {

static_assert(Call::kTinyLength <= kTile && Call::kTinyWidth <= kBlockDepth, "the tangent kernels see the same scores");

// Up to kLanes jobs. A `member` is the number of a query head within its group.
class Jobs {
 public:
  Jobs(const Call& call, const Options& options, Range numbers)
      : call_(call), options_(options), size_(numbers.size()) {
    for (int lane = 0; lane < size_; ++lane) {
      const Index example = (numbers.begin + lane) / call.key_heads;
      jobs_[lane] = {example, (numbers.begin + lane) % call.key_heads, options.masks.band_of(example)};
      scales[lane] = options.changes.scale_of(example);
    }
  }

  Vec scales = {};

  Index size() const { return size_; }

  // Inputs end at the job's length, and results are whole.
  enum Extent { kWithinLength, kWhole };

  Strands by_query(const Sequence& sequence, Index member, Extent extent = kWithinLength) const {
    Strands all(to_next_bundle(sequence));
    for (int lane = 0; lane < size_; ++lane) {
      const Job& job = jobs_[lane];
      all.set(lane, sequence.from(job.example, head_of(job, member), 0),
              extent == kWhole ? call_.queries : job.band.queries.end);
    }
    return all;
  }

  Strands by_key(const Sequence& sequence, Extent extent = kWithinLength) const {
    Strands all(to_next_bundle(sequence));
    for (int lane = 0; lane < size_; ++lane) {
      const Job& job = jobs_[lane];
      all.set(lane, sequence.from(job.example, job.key_head, 0), extent == kWhole ? call_.keys : job.band.keys.end);
    }
    return all;
  }

  // The jobs' scores in a stack of tiles, which start so many rows apart.
  Strands by_score(Panel stack, Index step) const {
    return Strands::in(stack, size_, step, call_.queries, round_up(call_.keys, kLanes));
  }

  // All of a job's scores within its lengths, or none if none is visible. It refers to `visible`.
  Patch patch_of(Index lane, Index member, Bits* visible) const {
    const auto& [example, key_head, band] = jobs_[lane];
    const Index head = head_of(jobs_[lane], member);
    const Coverage coverage = options_.masks.cover(band, example, head, band.queries, band.keys, visible);
    if (coverage == Coverage::kEmpty) return {{example, head, {}, {}}, nullptr};
    return {{example, head, band.queries, band.keys}, coverage == Coverage::kFull ? nullptr : visible};
  }

  // Sets those of a job's scores that lie beyond the patch's vectors.
  void fill_around(const Patch& patch, Panel tile, float value) const {
    if (patch.queries.end == call_.queries && patch.keys.end == call_.keys) return;
    for (Index i = 0; i < call_.queries; ++i) {
      const Index first = i < patch.queries.end ? round_up(patch.keys.end, kLanes) : 0;
      for (Index j = first; j < call_.keys; j += kLanes) store(tile[i] + j, splat(value));
    }
  }

 private:
  struct Job {
    Index example, key_head;
    Band band;
  };

  Index to_next_bundle(const Sequence& sequence) const {
    return ceil_div(kLanes, call_.key_heads) * sequence.example_stride;
  }

  Index head_of(const Job& job, Index member) const { return job.key_head * call_.group() + member; }

  const Call& call_;
  const Options& options_;
  const Index size_;
  Job jobs_[kLanes];
};

class TinyForwardItem {
 public:
  TinyForwardItem(const Call& call, const Options& options, const Epilogue& epilogue, Scratch& scratch)
      : call_(call),
        options_(options),
        epilogue_(epilogue),
        length_(call.queries),
        queries_(Bundle::take(scratch, length_, call.query.width)),
        keys_(Bundle::take(scratch, call.keys, call.key.width)),
        values_(Bundle::take(scratch, call.keys, call.value.width)),
        scores_(Bundle::take(scratch, length_, call.keys)),
        mixed_(Bundle::take(scratch, length_, call.value.width)),
        stack_(Panel::take_tile(scratch, kLanes * length_)),
        softmax_(Softmax::take(scratch, kLanes * length_, call.value.width)) {}

  void run(const Jobs& jobs) {
    keys_.gather(jobs.by_key(call_.key));
    values_.gather(jobs.by_key(call_.value));
    for (Index member = 0; member < call_.group(); ++member) attend(jobs, member);
  }

 private:
  void attend(const Jobs& jobs, Index member) {
    const Strands stacked = jobs.by_score(stack_, length_);
    queries_.gather(jobs.by_query(call_.query, member));
    multiply(scores_, queries_, keys_.transposed(), jobs.scales);
    scores_.scatter(stacked);

    Patch patches[kLanes];
    Bits visible[kLanes][kTile];
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      const Patch& patch = patches[lane] = jobs.patch_of(lane, member, visible[lane]);
      options_.changes.finish(patch, stack_.from(lane * length_));
      jobs.fill_around(patch, stack_.from(lane * length_), -kInfinity);
    }

    const Index rows = jobs.size() * length_;
    softmax_.reset_statistics(rows);
    for (Index row = 0; row < rows; row += kTile) {
      float decay[kTile];
      softmax_.from(row).absorb(stack_[row], std::min(kTile, rows - row), call_.keys, decay);
    }
    for (Index lane = 0; lane < jobs.size(); ++lane) options_.dropout.apply(patches[lane], stack_.from(lane * length_));

    scores_.gather(stacked);
    multiply(mixed_, scores_, values_, splat(1));
    mixed_.scatter(Strands::in(softmax_.mixed, jobs.size(), length_, length_, round_up(mixed_.columns, kLanes)));
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      epilogue_.write(softmax_.from(lane * length_), patches[lane].example, patches[lane].head, {0, length_});
    }
  }

  const Call& call_;
  const Options& options_;
  const Epilogue& epilogue_;
  const Index length_;
  const Bundle queries_, keys_, values_, scores_, mixed_;
  const Panel stack_;
  const Softmax softmax_;
};

class TinyBackwardItem {
 public:
  TinyBackwardItem(const BackwardCall& whole, const PerScore& d_bias, LearnedSums& learned, Scratch& scratch)
      : whole_(whole),
        call_(whole.call),
        step_(round_up(call_.queries, kChains)),
        queries_(Bundle::take(scratch, call_.queries, call_.query.width)),
        keys_(Bundle::take(scratch, call_.keys, call_.key.width)),
        values_(Bundle::take(scratch, call_.keys, call_.value.width)),
        weights_(Bundle::take(scratch, call_.queries, call_.keys)),
        d_outputs_(Bundle::take(scratch, call_.queries, call_.value.width)),
        d_scores_(Bundle::take(scratch, call_.queries, call_.keys)),
        d_keys_(Bundle::take(scratch, call_.keys, call_.key.width)),
        d_values_(Bundle::take(scratch, call_.keys, call_.value.width)),
        weight_stack_(Panel::take_tile(scratch, kLanes * step_)),
        d_score_stack_(Panel::take_tile(scratch, kLanes * step_)),
        gradient_(whole, d_bias, learned, scratch) {}

  void run(const Jobs& jobs) {
    keys_.gather(jobs.by_key(call_.key));
    values_.gather(jobs.by_key(call_.value));
    d_keys_.clear(), d_values_.clear();
    for (Index member = 0; member < call_.group(); ++member) differentiate(jobs, member);
    d_keys_.scatter(jobs.by_key(whole_.gradients.d_key, Jobs::kWhole));
    d_values_.scatter(jobs.by_key(whole_.gradients.d_value, Jobs::kWhole));
  }

 private:
  void differentiate(const Jobs& jobs, Index member) {
    const Strands stacked_weights = jobs.by_score(weight_stack_, step_),
                  stacked_d_scores = jobs.by_score(d_score_stack_, step_);

    // S = Q K^T and dP = dO V^T
    queries_.gather(jobs.by_query(call_.query, member));
    multiply(weights_, queries_, keys_.transposed(), jobs.scales);
    weights_.scatter(stacked_weights);
    d_outputs_.gather(jobs.by_query(whole_.rows.d_output, member));
    multiply(d_scores_, d_outputs_, values_.transposed(), splat(1));
    d_scores_.scatter(stacked_d_scores);

    // P and dS
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      Bits visible[kTile];
      const Patch patch = jobs.patch_of(lane, member, visible);
      const Panel weights = weight_stack_.from(lane * step_), d_scores = d_score_stack_.from(lane * step_);
      softmax_.start(call_, whole_.statistics, whole_.rows, patch.example, patch.head, patch.queries);
      gradient_.apply(patch, softmax_, weights, d_scores);
      for (const Panel& each : {weights, d_scores}) jobs.fill_around(patch, each, 0);
    }
    weights_.gather(stacked_weights);
    d_scores_.gather(stacked_d_scores);

    // dV += P^T dO, dK += dS^T Q and dQ = dS K
    const Bundle& d_queries = queries_;
    multiply<true>(d_values_, weights_.transposed(), d_outputs_, splat(1));
    multiply<true>(d_keys_, d_scores_.transposed(), queries_, jobs.scales);
    multiply(d_queries, d_scores_, keys_, whole_.gradients.omits_scale ? splat(1) : jobs.scales);
    d_queries.scatter(jobs.by_query(whole_.gradients.d_query, member, Jobs::kWhole));
  }

  const BackwardCall& whole_;
  const Call& call_;
  const Index step_;  // From one job's rows in a stack to the next one's.
  const Bundle queries_, keys_, values_, weights_, d_outputs_, d_scores_, d_keys_, d_values_;
  const Panel weight_stack_, d_score_stack_;
  SoftmaxGradient softmax_;
  PatchGradient gradient_;
};

// A work item's jobs: whole examples and whole bundles. The threads have no say, since gradients are summed by item.
class TinyPlan {
 public:
  const double cost;

  TinyPlan(const Call& call, const Options& options, double products, Index least_examples = 1)
      : cost(cost_of(call, call.batch, call.queries, call.keys, call.keys, products) +
             products * kCostOfPatch * call.batch * call.heads),
        call_(call),
        options_(options),
        jobs_(call.batch * call.key_heads),
        run_(round_up(std::max<Index>(jobs_ * kCostOfItem / cost, least_examples * call.key_heads),
                      std::lcm(call.key_heads, kLanes))) {}

  Index items() const { return ceil_div(jobs_, run_); }

  template <typename Kernel>
  void run(Index item, Kernel&& kernel) const {
    const Range own = piece(item, run_) & Range{0, jobs_};
    for (Index first = own.begin; first < own.end; first += kLanes) {
      kernel.run(Jobs(call_, options_, Range{first, first + kLanes} & own));
    }
  }

 private:
  static constexpr double kCostOfPatch = 3e3, kCostOfItem = 2e6;

  const Call& call_;
  const Options& options_;
  const Index jobs_, run_;
};

void run_tiny_forward(const Call& call, const Workers& workers) {
  const Options options(call, workers);
  const Epilogue epilogue(call);
  const TinyPlan plan(call, options, 1);
  workers.run(plan.items(), plan.cost,
              [&](Index item, Scratch& scratch) { plan.run(item, TinyForwardItem(call, options, epilogue, scratch)); });
}

// What examples share, an item sums by itself, and adds when the item before it has. Their keys must be their own.
void run_tiny_backward(const BackwardCall& whole, const Workers& workers) {
  const PerScore& d_bias = whole.gradients.d_bias;
  const bool shares_bias = d_bias && d_bias.examples.of_call;
  const TinyPlan plan(whole.call, whole.options, 2.5, shares_bias ? d_bias.examples.count : 1);
  std::vector<Progress> progress(shares_bias || whole.gradients.through_changes.has_additions ? plan.items() : 0);
  whole.gradients.clear_sums(whole.call, workers);

  workers.run(plan.items(), plan.cost, [&](Index item, Scratch& scratch) {
    const Finishing finishing{progress.empty() ? nullptr : &progress[item]};
    std::vector<float> bias_sums(shares_bias ? d_bias.elements() : 0);
    PerScore own_d_bias = d_bias;
    if (shares_bias) own_d_bias.data = reinterpret_cast<std::byte*>(bias_sums.data());
    LearnedSums learned;
    plan.run(item, TinyBackwardItem(whole, own_d_bias, learned, scratch));

    if (finishing.progress && item > 0) progress[item - 1].wait_until_finished();
    for (std::size_t i = 0; i < bias_sums.size(); ++i) reinterpret_cast<float*>(d_bias.data)[i] += bias_sums[i];
    learned.add_to_gradients();
  });
}

}  // namespace
}  // namespace jax_attn::cpu
