// The loops and the scheduling of the backward kernel and of its tangent.
//
// A work item keeps a block of one head's keys and values with their gradients, and loops over the queries. So it owns
// its dK and dV, but shares dQ with the head's other blocks, and a broadcast bias's gradient with other heads. Items
// add to shared gradients in a fixed order, one query tile at a time, each continuing the previous item's sum. So
// results depend neither on the number of threads nor on the block size.
//
// Any score may contribute to any element of an array that a `score_mod` reads. For those gradients an item keeps
// private sums, and adds them once all earlier items have added theirs. That order depends on the block size, which is
// then chosen without regard to the number of threads.
#pragma once

#include "cpu/kernels/gradients.h"
#include "cpu/kernels/scheduling.h"

namespace jax_attn::cpu {
namespace {

// Block `number` of one key head's keys, in blocks of `size` keys.
struct KeyBlock {
  Index key_example, key_head, number, size;
  Range query_tiles;  // The block contributes to no query tile outside this range.
  bool has_next;      // Whether the same thread takes the next key head's block next.
};

// The key blocks that contribute to dQ of a tile of queries. The first starts the sum, and the last writes the result.
Range dq_contributors(const Band& band, Range queries, Index block_keys) {
  const Range visible = band.visible_keys(queries);
  return visible.empty() ? Range{0, 1} : intervals_covering(visible, block_keys);
}

// A work item's own progress, and the progress of the items that it waits for. Each is null if nothing is shared.
struct Dependencies {
  ProgressGuard own;
  const Progress* earlier_keys;  // The same key head's previous block, which adds to dQ first.
  const Progress* earlier_head;  // An earlier head's same block, which adds to the bias's gradient first.
  const Progress* earlier_item;  // The previous item, which adds to the gradients of a `score_mod`'s arrays first.
};

// A block of keys and values, or of their tangents, packed for the GEMMs: K^T and V^T for S and dP, and K for dQ.
class PackedKeys {
 public:
  // A tensor without data, such as a zero tangent, gets no panels.
  PackedKeys(const TensorView& key, const TensorView& value, Index size, Scratch& scratch)
      : key_(key),
        value_(value),
        transposed_keys_(key.data ? Panel::allocate(scratch, size / kTile * transposed_rows(key.width), kTile)
                                  : Panel{}),
        transposed_values_(value.data ? Panel::allocate(scratch, size / kTile * transposed_rows(value.width), kTile)
                                      : Panel{}),
        key_rows_(key.data ? Panel::allocate(scratch, words_for(size), key.width) : Panel{}) {}

  // Each returns the panel that starts at key `row` of the block.
  Panel transposed_keys(Index row) const { return transposed_from(transposed_keys_, key_.width, row); }
  Panel transposed_values(Index row) const { return transposed_from(transposed_values_, value_.width, row); }
  Panel key_rows(Index row) const { return key_.data ? key_rows_.from(row / kElementsPerWord) : Panel{}; }

  // Packs one tile of keys, which begins at key `row` of the block.
  void pack(Index example, Index head, Range keys, Index row, bool transposes_keys = true) const {
    if (value_.data) pack_rhs_transposed(transposed_values(row), value_.from(example, head, keys.begin), keys.size());
    if (!key_.data) return;
    pack_rhs(key_rows(row), key_.from(example, head, keys.begin), keys.size());
    if (transposes_keys) pack_rhs_transposed(transposed_keys(row), key_.from(example, head, keys.begin), keys.size());
  }

 private:
  static Panel transposed_from(Panel transposed, Index width, Index row) {
    return transposed.data ? transposed.from(row / kTile * transposed_rows(width), row % kTile) : Panel{};
  }

  const TensorView &key_, &value_;
  const Panel transposed_keys_, transposed_values_, key_rows_;
};

// The loops of one work item. A subclass supplies the arithmetic, in `differentiate`.
class KeyBlockItem {
 public:
  KeyBlockItem(const BackwardCall& pass, const KeyBlock& block, Scratch& scratch)
      : call_(pass.call),
        options_(pass.options),
        statistics_(pass.statistics),
        delta_inputs_(pass.delta_inputs),
        gradients_(pass.gradients),
        sharing_examples_(gradients_.sharing_examples.of(block.key_example)),
        heads_(std::ssize(sharing_examples_) * call_.group_size()),
        query_rows_(call_.rows_of(sharing_examples_.front())),
        key_rows_(call_.keys_of(sharing_examples_.front())),
        key_head_(block.key_head),
        block_(block.number),
        block_keys_(block.size),
        next_job_(block.has_next ? block.key_example * call_.key_heads + block.key_head + 1 : -1),
        steps_{(tiles() - block.query_tiles.end) * heads_, (tiles() - block.query_tiles.begin) * heads_},
        dim_(call_.query.width),
        value_dim_(call_.value.width),
        packed_kv_(call_.key, call_.value, block.size, scratch),
        d_keys_(Panel::allocate(scratch, block.size, dim_)),
        d_values_(Panel::allocate(scratch, block.size, value_dim_)),
        queries_(PackedRows::allocate(scratch, dim_)),
        d_outputs_(PackedRows::allocate(scratch, value_dim_)),
        d_queries_(Panel::allocate(scratch, kTile, dim_)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        packed_counts_(scratch.allocate<Index>(block.size / kTile)) {}

  void run(const Dependencies& dependencies) {
    std::fill_n(packed_counts_, block_keys_ / kTile, 0);
    for (Index step = steps_.begin; step < steps_.end; ++step) {
      if (dependencies.earlier_head && step % heads_ == 0) dependencies.earlier_head->wait_for(step + heads_);
      if (step % call_.group_size() == 0) start_example(example_of(step));
      run_step(step, dependencies.earlier_keys);
      if (dependencies.own.progress) dependencies.own.progress->reach(step + 1);
    }
    write_block(gradients_.d_key, d_keys_);
    write_block(gradients_.d_value, d_values_);
    // The next head waits only for this item. So this item must not finish before the earlier heads, which may have
    // more steps.
    if (dependencies.earlier_head) dependencies.earlier_head->wait_until_finished();
    if (dependencies.earlier_item) dependencies.earlier_item->wait_until_finished();
    learned_sums_.add_to_gradients();
  }

 protected:
  // Adds a subtile's contribution to dQ, dK and dV. `key` is the index of its first key within the block.
  virtual void differentiate(const Subtile& subtile, Index key) = 0;

  // The tangent kernel overrides these two, to pack the tangents as well.
  virtual void pack_keys(Range keys, Index row) {
    packed_kv_.pack(example_, key_head_, keys, row, !uses_skinny_qk(call_, call_.queries));
  }
  virtual void pack_queries(Index head, Range queries) {
    queries_.pack(call_.query.from(example_, head, queries.begin), queries.size());
    d_outputs_.pack(delta_inputs_.d_output.from(example_, head, queries.begin), queries.size());
    softmax_.start(call_, statistics_, delta_inputs_, {example_, head, queries});
  }

  // A step is one query tile of one head of one example. Steps run from the last queries to the first, so that under a
  // causal mask all key blocks have work from the start.
  Index tiles() const { return ceil_div(query_rows_, kTile); }
  Index example_of(Index step) const { return sharing_examples_[step % heads_ / call_.group_size()]; }
  Index head_of(Index step) const { return key_head_ * call_.group_size() + step % call_.group_size(); }
  Range tile_of(Index step) const { return nth_interval(tiles() - 1 - step / heads_, kTile) & Range{0, query_rows_}; }

  void start_example(Index example) {
    example_ = example;
    band_ = options_.masks.band_of(example);
    keys_ = nth_interval(block_, block_keys_) & band_.keys;
  }

  // Packs a tile of keys when a query first sees it, which may be never. It is packed again for an example whose key
  // length cuts the tile differently.
  void start_keys(Index number) {
    const Range keys = nth_interval(number, kTile) & keys_, next = nth_interval(number + 1, kTile) & keys_;
    const Index row = keys.begin - keys_.begin;
    const Index packed_before = std::exchange(packed_counts_[row / kTile], keys.size());
    if (packed_before == keys.size()) return;
    pack_keys(keys, row);
    if (packed_before > 0) return;
    for (const Panel& sums : {d_keys_, d_values_}) clear(sums.from(row), std::min(kTile, key_rows_ - keys.begin));
    prefetcher_.enqueue(call_.value, example_, key_head_, next);
    prefetcher_.enqueue(call_.key, example_, key_head_, next);
  }

  void write_block(const TensorView& gradient, Panel sums) const {
    const Range all = nth_interval(block_, block_keys_) & Range{0, key_rows_};
    for (Index row = 0; row < all.size(); row += kTile) {
      const Range tile = Range{all.begin + row, all.begin + row + kTile} & all;
      const RowView to = gradient.from(sharing_examples_.front(), key_head_, tile.begin);
      if (packed_counts_[row / kTile] > 0) {
        store_rows(to, sums.from(row), tile.size());
      } else {
        clear(to, tile.size());
      }
    }
  }

  void start_queries(Index step) {
    pack_queries(head_of(step), tile_of(step) & band_.queries);
    if (step + 1 < steps_.end) return prefetch_queries(example_of(step + 1), head_of(step + 1), tile_of(step + 1));
    if (next_job_ >= 0) prefetch_next_job();
    for (const TensorView* each : {&gradients_.d_value, &gradients_.d_key})
      prefetcher_.enqueue(*each, example_, key_head_, keys_);
  }

  void prefetch_queries(Index example, Index head, Range tile) {
    if (block_ > 0) prefetcher_.enqueue(gradients_.d_query_sums, example, head, tile);
    for (const TensorView* each :
         {&delta_inputs_.remainder, &delta_inputs_.output, &delta_inputs_.d_output, &call_.query})
      prefetcher_.enqueue(*each, example, head, tile);
  }

  // It starts with its last queries and its first keys.
  void prefetch_next_job() {
    const Index example = gradients_.sharing_examples.of(next_job_ / call_.key_heads).front();
    const Index key_head = next_job_ % call_.key_heads, rows = call_.rows_of(example);
    for (const TensorView* each : {&call_.value, &call_.key})
      prefetcher_.enqueue(*each, example, key_head, Range{0, std::min(kTile, call_.keys_of(example))});
    prefetch_queries(example, key_head * call_.group_size(), {(rows - 1) / kTile * kTile, rows});
  }

  // Processes one query tile against the block's keys, continuing the sum for dQ that the previous block left.
  void run_step(Index step, const Progress* earlier_keys) {
    const Index head = head_of(step);
    const Range tile = tile_of(step), queries = tile & band_.queries, visible = band_.visible_keys(queries);
    const Range contributors = dq_contributors(band_, queries, block_keys_);
    if (block_ < contributors.begin || block_ >= contributors.end) return;
    const bool is_first = block_ == contributors.begin, is_last = block_ == contributors.end - 1;
    const TensorView& destination = is_last ? gradients_.d_query : gradients_.d_query_sums;
    if (!is_first) earlier_keys->wait_for(step + 1);

    bool is_started = false;
    const auto start_d_queries = [&] {
      if (is_first) return clear(d_queries_, tile.size());
      load_rows(d_queries_, gradients_.d_query_sums.from(example_, head, tile.begin), tile.size());
    };
    const Range key_tiles = intervals_covering(visible & keys_, kTile);
    for (Index number = key_tiles.begin; number < key_tiles.end; ++number) {
      options_.masks.for_each_subtile(band_, example_, head, queries, nth_interval(number, kTile) & keys_,
                                      [&](const Subtile& subtile) {
                                        if (!std::exchange(is_started, true)) {
                                          start_queries(step);
                                          start_d_queries();
                                          prefetcher_.enqueue(destination, example_, head, tile);
                                        }
                                        start_keys(number);
                                        differentiate(subtile, subtile.keys.begin - keys_.begin);
                                      });
    }

    if (!is_started) {
      if (!is_first && destination.data == gradients_.d_query_sums.data) return;
      start_d_queries();
    }
    store_rows(destination.from(example_, head, tile.begin), d_queries_, tile.size());
  }

  const Call& call_;
  const ScoreOptions& options_;
  const SoftmaxStatistics& statistics_;
  const DeltaInputs& delta_inputs_;
  const Gradients& gradients_;
  const std::span<const Index> sharing_examples_;
  const Index heads_;  // The query heads that read this key head, counted over all the sharing examples.
  const Index query_rows_, key_rows_;  // The lengths of those examples, padding included.
  const Index key_head_, block_, block_keys_;
  const Index next_job_;  // The key head, counted over all examples, that this thread takes next. Or -1.
  const Range steps_;
  const Index dim_, value_dim_;
  const PackedKeys packed_kv_;  // The block's keys and values.
  const Panel d_keys_, d_values_;
  const PackedRows queries_, d_outputs_;  // The current step's Q and dO.
  const Panel d_queries_, pack_buffer_;
  Index* const packed_counts_;  // For each tile of the block, how many keys are packed.
  // The current step's example. `band_` is its band, and `keys_` the block's keys within its length.
  Index example_ = 0;
  Band band_ = {};
  Range keys_;
  SoftmaxGradient softmax_;
  LearnedSums learned_sums_;
  Prefetcher prefetcher_;
  [[maybe_unused]] GemmScope gemm_scope_;
};

// Returns [key examples][blocks]: for each key block, the smallest range with every query tile that it contributes to.
std::vector<Range> query_tiles_of_blocks(const BackwardCall& pass, const BlockPartition& blocks) {
  const Index examples = pass.gradients.d_key.examples.count;
  std::vector<Range> found(examples * blocks.count);
  for (Index example = 0; example < examples; ++example) {
    for (const Index sharer : pass.gradients.sharing_examples.of(example)) {
      const Index tiles = ceil_div(pass.call.rows_of(sharer), kTile);
      if (blocks.count == 1) {
        found[example] = {0, tiles};
        continue;
      }
      const Band band = pass.options.masks.band_of(sharer);
      for (Index tile = 0; tile < tiles; ++tile) {
        const Range contributors = dq_contributors(band, nth_interval(tile, kTile), blocks.size * kTile);
        for (Index block = contributors.begin; block < contributors.end; ++block) {
          Range& block_tiles = found[example * blocks.count + block];
          block_tiles = block_tiles | Range{tile, tile + 1};
        }
      }
    }
  }
  return found;
}

// Calls `work(block, dependencies, scratch)` in parallel for each key block. `copies` is how many packed copies of its
// keys and values a work item keeps, and `products` how many GEMMs it runs for each subtile.
template <typename Work>
void for_each_key_block(const BackwardCall& pass, const Workers& workers, Index copies, Index products, Work work) {
  const Call& call = pass.call;
  const Gradients& gradients = pass.gradients;
  gradients.clear_sums(pass.call, workers);

  const Index jobs = gradients.d_key.examples.count * call.key_heads, dim = call.query.width,
              value_dim = call.value.width;
  const Index tile_bytes = kTile * 4 * (copies * words_for(2 * dim + value_dim) + dim + value_dim);
  const double cost =
      estimate_cost(call, call.batch, call.queries, call.keys, pass.options.masks.max_keys_per_query(), products / 2.0);
  constexpr Index kNominalThreads = 8;
  const bool has_operand_gradients = gradients.score_vjp.accumulates_gradients;
  const Index threads = has_operand_gradients ? kNominalThreads : workers.threads_for(cost);
  const BlockPartition blocks(ceil_div(call.keys, kTile), call.resident_bytes / tile_bytes, jobs, threads);
  const bool shares_bias = gradients.d_bias && gradients.d_bias.matrices() < call.batch * call.heads;
  // In jobs, each of which is one key head of one example.
  const Index bias_sharer_distance = gradients.d_bias.heads > 1 ? call.key_heads : 1;
  const std::vector<Range> query_tiles = query_tiles_of_blocks(pass, blocks);
  std::vector<Progress> progress(blocks.count > 1 || shares_bias || has_operand_gradients ? blocks.count * jobs : 0);

  // Every head's first block runs first. Under a causal mask those have the most work, and later blocks then seldom
  // wait.
  run_in_streaks(workers, blocks.count * jobs, cost, progress.empty(),
                 [&](Index item, bool has_next, Scratch& scratch) {
                   const Index block = item / jobs, job = item % jobs, example = job / call.key_heads;
                   const Dependencies dependencies = {
                       {progress.empty() ? nullptr : &progress[item]},
                       block > 0 ? &progress[item - jobs] : nullptr,
                       shares_bias && job >= bias_sharer_distance ? &progress[item - bias_sharer_distance] : nullptr,
                       has_operand_gradients && item > 0 ? &progress[item - 1] : nullptr};
                   // A short sequence of a packed call has no later blocks. Its first writes dQ, even if it has no
                   // keys.
                   if (call.is_packed() && block > 0 && block * blocks.size * kTile >= call.keys_of(example)) {
                     // The next item waits only for this one, so this one must not finish before those before it.
                     if (dependencies.earlier_item) dependencies.earlier_item->wait_until_finished();
                     return;
                   }
                   work({example, job % call.key_heads, block, blocks.size * kTile,
                         query_tiles[example * blocks.count + block], has_next},
                        dependencies, scratch);
                 });
}

}  // namespace
}  // namespace jax_attn::cpu
