// The forward and backward kernels for sequences so short that one would leave a tile nearly empty.
//
// A job is one key head of one example. The GEMMs process kLanes jobs at once, one in each SIMD lane (batched_gemm.h).
// Between the GEMMs, the jobs' scores are stacked in one row-major panel. There each job is a subtile, to which masks,
// score changes and the softmax apply as in the other kernels.
#pragma once

#include "cpu/kernels/batched_gemm.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/score_gradient.h"
#include "cpu/kernels/softmax.h"

namespace jax_attn::cpu {
namespace {

static_assert(Call::kTinyLength <= kTile && Call::kTinyWidth <= kBlockDepth, "the tangent kernels see the same scores");

// Up to kLanes jobs, one for each lane.
class LaneJobs {
 public:
  LaneJobs(const Call& call, const ScoreOptions& options, Range numbers)
      : call_(call), options_(options), size_(numbers.size()) {
    for (int lane = 0; lane < size_; ++lane) {
      const Index example = (numbers.begin + lane) / call.key_heads;
      jobs_[lane] = {example, (numbers.begin + lane) % call.key_heads, options.masks.band_of(example)};
      scales[lane] = options.score_transform.scale_of(example);
    }
  }

  Vec scales = {};

  Index size() const { return size_; }

  // Inputs are read only within the example's length, while results are written for the whole padded length.
  enum Extent { kWithinLength, kPadded };

  LaneViews query_views(const TensorView& tensor, Index head_in_group, Extent extent = kWithinLength) const {
    LaneViews views(prefetch_distance(tensor, call_.queries));
    for (int lane = 0; lane < size_; ++lane) {
      const Job& job = jobs_[lane];
      views.set(lane, tensor.from(job.example, head_of(job, head_in_group), 0),
                extent == kPadded ? call_.rows_of(job.example) : job.band.queries.end);
    }
    return views;
  }

  LaneViews key_views(const TensorView& tensor, Extent extent = kWithinLength) const {
    LaneViews views(prefetch_distance(tensor, call_.keys));
    for (int lane = 0; lane < size_; ++lane) {
      const Job& job = jobs_[lane];
      views.set(lane, tensor.from(job.example, job.key_head, 0),
                extent == kPadded ? call_.keys_of(job.example) : job.band.keys.end);
    }
    return views;
  }

  // Views of the jobs' scores in the stacked panel, where consecutive jobs start `step` rows apart.
  LaneViews score_views(Panel stack, Index step) const {
    return LaneViews::in_panel(stack, size_, step, call_.queries, round_up(call_.keys, kLanes));
  }

  // Returns a job's scores within its lengths, or an empty subtile if none is visible. The result points to `visible`.
  Subtile subtile_of(Index lane, Index head_in_group, BitMask* visible) const {
    const auto& [example, key_head, band] = jobs_[lane];
    const Index head = head_of(jobs_[lane], head_in_group);
    const Coverage coverage = options_.masks.classify_tile(band, example, head, band.queries, band.keys, visible);
    if (coverage == Coverage::kEmpty) return {{example, head, {}, {}}, nullptr};
    return {{example, head, band.queries, band.keys}, coverage == Coverage::kFull ? nullptr : visible};
  }

  // Sets a job's scores outside the subtile to `value`, except those that share a vector with the subtile's last keys.
  void fill_outside(const Subtile& subtile, Panel tile, float value) const {
    if (subtile.queries.end == call_.queries && subtile.keys.end == call_.keys) return;
    for (Index i = 0; i < call_.queries; ++i) {
      const Index first = i < subtile.queries.end ? round_up(subtile.keys.end, kLanes) : 0;
      for (Index j = first; j < call_.keys; j += kLanes) store(tile[i] + j, splat(value));
    }
  }

 private:
  struct Job {
    Index example, key_head;
    Band band;
  };

  Index prefetch_distance(const TensorView& tensor, Index length) const {
    const Index to_next_example = call_.is_packed() ? length * tensor.position_stride : tensor.example_stride;
    return ceil_div(kLanes, call_.key_heads) * to_next_example;
  }

  Index head_of(const Job& job, Index head_in_group) const { return job.key_head * call_.group_size() + head_in_group; }

  const Call& call_;
  const ScoreOptions& options_;
  const Index size_;
  Job jobs_[kLanes];
};

class TinyForwardItem {
 public:
  TinyForwardItem(const Call& call, const ScoreOptions& options, const Epilogue& epilogue, Scratch& scratch)
      : call_(call),
        options_(options),
        epilogue_(epilogue),
        length_(call.queries),
        queries_(InterleavedMatrix::allocate(scratch, length_, call.query.width)),
        keys_(InterleavedMatrix::allocate(scratch, call.keys, call.key.width)),
        values_(InterleavedMatrix::allocate(scratch, call.keys, call.value.width)),
        scores_(InterleavedMatrix::allocate(scratch, length_, call.keys)),
        output_accumulator_(InterleavedMatrix::allocate(scratch, length_, call.value.width)),
        stack_(Panel::allocate_tile(scratch, kLanes * length_)),
        softmax_(OnlineSoftmax::allocate(scratch, kLanes * length_, call.value.width, epilogue.needs_rounded_sums())),
        pack_buffer_(Panel::allocate_tile(scratch)) {}

  void run(const LaneJobs& jobs) {
    keys_.gather(jobs.key_views(call_.key));
    values_.gather(jobs.key_views(call_.value));
    for (Index head_in_group = 0; head_in_group < call_.group_size(); ++head_in_group)
      process_head(jobs, head_in_group);
  }

 private:
  void process_head(const LaneJobs& jobs, Index head_in_group) {
    const LaneViews stacked = jobs.score_views(stack_, length_);
    queries_.gather(jobs.query_views(call_.query, head_in_group));
    batched_gemm(scores_, queries_, keys_.transposed(), jobs.scales);
    scores_.scatter(stacked);

    Subtile subtiles[kLanes];
    BitMask visible[kLanes][kTile];
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      const Subtile& subtile = subtiles[lane] = jobs.subtile_of(lane, head_in_group, visible[lane]);
      options_.score_transform.apply(subtile, stack_.from(lane * length_));
      jobs.fill_outside(subtile, stack_.from(lane * length_), -kInfinity);
    }

    const Index rows = jobs.size() * length_;
    softmax_.reset_statistics(rows);
    for (Index row = 0; row < rows; row += kTile) {
      float row_scale[kTile];
      const Index count = std::min(kTile, rows - row);
      softmax_.from(row).update(stack_[row], count, call_.keys, row_scale);
      if (const Panel sums = softmax_.rounded_sums.from(row); sums.data) {
        clear(sums, round_up(count, kLanes));
        add_to_row_sums(sums, pack_along_keys(stack_.from(row), count, call_.keys, pack_buffer_), count, call_.keys);
      }
    }
    for (Index lane = 0; lane < jobs.size(); ++lane)
      options_.dropout.apply(subtiles[lane], stack_.from(lane * length_));

    scores_.gather(stacked);
    batched_gemm(output_accumulator_, scores_, values_, splat(1));
    output_accumulator_.scatter(LaneViews::in_panel(softmax_.output_accumulator, jobs.size(), length_, length_,
                                                    round_up(output_accumulator_.columns, kLanes)));
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      const Index example = subtiles[lane].example;
      epilogue_.write(softmax_.from(lane * length_), example, subtiles[lane].head, {0, call_.rows_of(example)});
    }
  }

  const Call& call_;
  const ScoreOptions& options_;
  const Epilogue& epilogue_;
  const Index length_;
  const InterleavedMatrix queries_, keys_, values_, scores_, output_accumulator_;
  const Panel stack_;
  const OnlineSoftmax softmax_;
  const Panel pack_buffer_;
};

class TinyBackwardItem {
 public:
  TinyBackwardItem(const BackwardCall& pass, const ScoreMatrixView& d_bias, LearnedSums& learned_sums, Scratch& scratch)
      : pass_(pass),
        call_(pass.call),
        step_(round_up(call_.queries, kExpInterleave)),
        queries_(InterleavedMatrix::allocate(scratch, call_.queries, call_.query.width)),
        keys_(InterleavedMatrix::allocate(scratch, call_.keys, call_.key.width)),
        values_(InterleavedMatrix::allocate(scratch, call_.keys, call_.value.width)),
        weights_(InterleavedMatrix::allocate(scratch, call_.queries, call_.keys)),
        d_outputs_(InterleavedMatrix::allocate(scratch, call_.queries, call_.value.width)),
        d_scores_(InterleavedMatrix::allocate(scratch, call_.queries, call_.keys)),
        d_keys_(InterleavedMatrix::allocate(scratch, call_.keys, call_.key.width)),
        d_values_(InterleavedMatrix::allocate(scratch, call_.keys, call_.value.width)),
        weight_stack_(Panel::allocate_tile(scratch, kLanes * step_)),
        d_score_stack_(Panel::allocate_tile(scratch, kLanes * step_)),
        gradient_(pass, d_bias, learned_sums, scratch) {}

  void run(const LaneJobs& jobs) {
    keys_.gather(jobs.key_views(call_.key));
    values_.gather(jobs.key_views(call_.value));
    d_keys_.clear(), d_values_.clear();
    for (Index head_in_group = 0; head_in_group < call_.group_size(); ++head_in_group)
      differentiate(jobs, head_in_group);
    d_keys_.scatter(jobs.key_views(pass_.gradients.d_key, LaneJobs::kPadded));
    d_values_.scatter(jobs.key_views(pass_.gradients.d_value, LaneJobs::kPadded));
  }

 private:
  void differentiate(const LaneJobs& jobs, Index head_in_group) {
    const LaneViews stacked_weights = jobs.score_views(weight_stack_, step_),
                    stacked_d_scores = jobs.score_views(d_score_stack_, step_);

    // S = Q K^T and dP = dO V^T
    queries_.gather(jobs.query_views(call_.query, head_in_group));
    batched_gemm(weights_, queries_, keys_.transposed(), jobs.scales);
    weights_.scatter(stacked_weights);
    d_outputs_.gather(jobs.query_views(pass_.delta_inputs.d_output, head_in_group));
    batched_gemm(d_scores_, d_outputs_, values_.transposed(), splat(1));
    d_scores_.scatter(stacked_d_scores);

    // P and dS
    for (Index lane = 0; lane < jobs.size(); ++lane) {
      BitMask visible[kTile];
      const Subtile subtile = jobs.subtile_of(lane, head_in_group, visible);
      const Panel weights = weight_stack_.from(lane * step_), d_scores = d_score_stack_.from(lane * step_);
      softmax_.start(call_, pass_.statistics, pass_.delta_inputs, {subtile.example, subtile.head, subtile.queries});
      gradient_.apply(subtile, softmax_, weights, d_scores);
      for (const Panel& each : {weights, d_scores}) jobs.fill_outside(subtile, each, 0);
    }
    weights_.gather(stacked_weights);
    d_scores_.gather(stacked_d_scores);

    // dV += P^T dO, dK += dS^T Q and dQ = dS K
    const InterleavedMatrix& d_queries = queries_;
    batched_gemm<true>(d_values_, weights_.transposed(), d_outputs_, splat(1));
    batched_gemm<true>(d_keys_, d_scores_.transposed(), queries_, jobs.scales);
    batched_gemm(d_queries, d_scores_, keys_, pass_.gradients.d_query_omits_scale ? splat(1) : jobs.scales);
    d_queries.scatter(jobs.query_views(pass_.gradients.d_query, head_in_group, LaneJobs::kPadded));
  }

  const BackwardCall& pass_;
  const Call& call_;
  const Index step_;  // The number of rows from one job to the next in the stacked panels.
  const InterleavedMatrix queries_, keys_, values_, weights_, d_outputs_, d_scores_, d_keys_, d_values_;
  const Panel weight_stack_, d_score_stack_;
  SoftmaxGradient softmax_;
  ScoreGradient gradient_;
};

// Divides the jobs into work items, each with whole examples and a multiple of kLanes jobs. The division must not
// depend on the number of threads, because shared gradients are summed item by item.
class TinyPlan {
 public:
  const double cost;

  TinyPlan(const Call& call, const ScoreOptions& options, double products, Index min_examples = 1)
      : cost(estimate_cost(call, call.batch, call.queries, call.keys, call.keys, products) +
             products * kCostOfSubtile * call.batch * call.heads),
        call_(call),
        options_(options),
        jobs_(call.batch * call.key_heads),
        jobs_per_item_(round_up(std::max<Index>(jobs_ * kCostOfItem / cost, min_examples * call.key_heads),
                                std::lcm(call.key_heads, kLanes))) {}

  Index items() const { return ceil_div(jobs_, jobs_per_item_); }

  template <typename Kernel>
  void run(Index item, Kernel&& kernel) const {
    const Range item_jobs = nth_interval(item, jobs_per_item_) & Range{0, jobs_};
    for (Index first = item_jobs.begin; first < item_jobs.end; first += kLanes) {
      kernel.run(LaneJobs(call_, options_, Range{first, first + kLanes} & item_jobs));
    }
  }

 private:
  static constexpr double kCostOfSubtile = 3e3, kCostOfItem = 2e6;

  const Call& call_;
  const ScoreOptions& options_;
  const Index jobs_, jobs_per_item_;
};

void run_tiny_forward(const Call& call, const Workers& workers) {
  const ScoreOptions options(call, workers);
  const Epilogue epilogue(call);
  const TinyPlan plan(call, options, 1);
  workers.run(plan.items(), plan.cost,
              [&](Index item, Scratch& scratch) { plan.run(item, TinyForwardItem(call, options, epilogue, scratch)); });
}

// Each item sums the gradients that examples share privately, and adds them after the previous item has added its own.
// Examples must not share their keys.
void run_tiny_backward(const BackwardCall& pass, const Workers& workers) {
  const ScoreMatrixView& d_bias = pass.gradients.d_bias;
  const bool shares_bias = d_bias && d_bias.examples.indices;
  const TinyPlan plan(pass.call, pass.options, 2.5, shares_bias ? d_bias.examples.count : 1);
  std::vector<Progress> progress(shares_bias || pass.gradients.score_vjp.accumulates_gradients ? plan.items() : 0);
  pass.gradients.clear_sums(pass.call, workers);

  workers.run(plan.items(), plan.cost, [&](Index item, Scratch& scratch) {
    const ProgressGuard guard{progress.empty() ? nullptr : &progress[item]};
    std::vector<float> bias_sums(shares_bias ? d_bias.elements() : 0);
    ScoreMatrixView item_d_bias = d_bias;
    if (shares_bias) item_d_bias.data = reinterpret_cast<std::byte*>(bias_sums.data());
    LearnedSums learned_sums;
    plan.run(item, TinyBackwardItem(pass, item_d_bias, learned_sums, scratch));

    if (guard.progress && item > 0) progress[item - 1].wait_until_finished();
    for (std::size_t i = 0; i < bias_sums.size(); ++i) reinterpret_cast<float*>(d_bias.data)[i] += bias_sums[i];
    learned_sums.add_to_gradients();
  });
}

}  // namespace
}  // namespace jax_attn::cpu
