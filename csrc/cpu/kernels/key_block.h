// How the backward kernel and its tangent walk through the scores, and sum their gradients.
//
// A work item keeps a block of one head's keys and values with their gradients, and the queries stream past. So dK and
// dV are its own, but dQ is shared with the head's other blocks, and a broadcast bias's gradient with other heads.
// Items add to those one after another, a query tile at a time, each continuing the sum where the last left it. Every
// sum thus runs in one order, whatever the threads and the size of the blocks.
//
// Any score may add to any part of what a `score_mod` learns. So there an item sums by itself, and adds that when all
// earlier items have. That order follows the blocks, which are then cut without regard to the threads.
#pragma once

#include "cpu/kernels/gradients.h"
#include "cpu/kernels/planning.h"

namespace jax_attn::cpu {
namespace {

// The `number`th piece, of `size` keys, of one head.
struct KeyBlock {
  Index key_example, key_head, number, size;
  Range query_tiles;  // It has no part in any other.
};

// The blocks that the band gives to a tile of queries. The first starts dQ's sum, and the last writes it out.
Range chain_of(const Band& band, Range queries, Index block_keys) {
  const Range seen = band.keys_of(queries);
  return seen.empty() ? Range{0, 1} : pieces_of(seen, block_keys);
}

// The items that one must wait for. Any of these is null where nothing is shared.
struct Dependencies {
  Finishing own;
  const Progress* earlier_keys;  // The same key head's previous block, which adds to dQ first.
  const Progress* earlier_head;  // An earlier head's same block, which adds to the bias's gradient first.
  const Progress* earlier_item;  // Which adds to the gradients of a function's operands first.
};

// A block of keys and values, or of their tangents, in the forms that the products take.
class PackedKeys {
 public:
  // A sequence without data gets no panels.
  PackedKeys(const Sequence& key, const Sequence& value, Index size, Scratch& scratch)
      : key_(key),
        value_(value),
        transposed_keys_(key.data ? Panel::take(scratch, size / kTile * transposed_rows(key.width), kTile) : Panel{}),
        transposed_values_(value.data ? Panel::take(scratch, size / kTile * transposed_rows(value.width), kTile)
                                      : Panel{}),
        key_rows_(key.data ? Panel::take(scratch, words_for(size), key.width) : Panel{}) {}

  // From the block's `row`th key on.
  Panel transposed_keys(Index row) const { return in_its_tile(transposed_keys_, key_.width, row); }
  Panel transposed_values(Index row) const { return in_its_tile(transposed_values_, value_.width, row); }
  Panel key_rows(Index row) const { return key_.data ? key_rows_.from(row / kPerWord) : Panel{}; }

  // One tile, which begins at the block's `row`th key.
  void pack(Index example, Index head, Range keys, Index row, bool transposes_keys = true) const {
    if (value_.data) pack_transposed(transposed_values(row), value_.from(example, head, keys.begin), keys.size());
    if (!key_.data) return;
    pack_by_rows(key_rows(row), key_.from(example, head, keys.begin), keys.size());
    if (transposes_keys) pack_transposed(transposed_keys(row), key_.from(example, head, keys.begin), keys.size());
  }

 private:
  static Panel in_its_tile(Panel transposed, Index width, Index row) {
    return transposed.data ? transposed.from(row / kTile * transposed_rows(width), row % kTile) : Panel{};
  }

  const Sequence &key_, &value_;
  const Panel transposed_keys_, transposed_values_, key_rows_;
};

// A kernel adds the arithmetic.
class KeyBlockItem {
 public:
  KeyBlockItem(const BackwardCall& whole, const KeyBlock& block, Scratch& scratch)
      : call_(whole.call),
        options_(whole.options),
        statistics_(whole.statistics),
        rows_(whole.rows),
        gradients_(whole.gradients),
        readers_(gradients_.readers_of(block.key_example)),
        heads_(std::ssize(readers_) * call_.group()),
        key_head_(block.key_head),
        block_(block.number),
        block_keys_(block.size),
        steps_{(tiles() - block.query_tiles.end) * heads_, (tiles() - block.query_tiles.begin) * heads_},
        dim_(call_.query.width),
        value_dim_(call_.value.width),
        inputs_(call_.key, call_.value, block.size, scratch),
        d_keys_(Panel::take(scratch, block.size, dim_)),
        d_values_(Panel::take(scratch, block.size, value_dim_)),
        queries_(BothWays::take(scratch, dim_)),
        d_outputs_(BothWays::take(scratch, value_dim_)),
        d_queries_(Panel::take(scratch, kTile, dim_)),
        spare_(Panel::take_tile(scratch)),
        packed_(scratch.take<Index>(block.size / kTile)) {}

  void run(const Dependencies& order) {
    std::fill_n(packed_, block_keys_ / kTile, 0);
    for (Index step = steps_.begin; step < steps_.end; ++step) {
      if (order.earlier_head && step % heads_ == 0) order.earlier_head->wait_for(step + heads_);
      if (step % call_.group() == 0) start_example(example_of(step));
      take_step(step, order.earlier_keys);
      if (order.own.progress) order.own.progress->reach(step + 1);
    }
    write_block(gradients_.d_key, d_keys_);
    write_block(gradients_.d_value, d_values_);
    // The next head takes this one's end for that of all before it, which may have had more steps.
    if (order.earlier_head) order.earlier_head->wait_until_finished();
    if (order.earlier_item) order.earlier_item->wait_until_finished();
    learned_.add_to_gradients();
  }

 protected:
  // Adds a patch's part to the sums. Its first key is the block's `key`th.
  virtual void differentiate(const Patch& patch, Index key) = 0;

  // For a kernel that reads more than the call's own arrays.
  virtual void pack_keys(Range keys, Index row) {
    inputs_.pack(example_, key_head_, keys, row, !is_thin(call_, call_.queries));
  }
  virtual void pack_queries(Index head, Range queries) {
    queries_.pack(call_.query.from(example_, head, queries.begin), queries.size());
    d_outputs_.pack(rows_.d_output.from(example_, head, queries.begin), queries.size());
    softmax_.start(call_, statistics_, rows_, example_, head, queries);
  }

  // A step is one query tile of one head of one example. They go from the last queries to the first: under a causal
  // mask, all blocks then start at once.
  Index tiles() const { return ceil_div(call_.queries, kTile); }
  Index example_of(Index step) const { return readers_[step % heads_ / call_.group()]; }
  Index head_of(Index step) const { return key_head_ * call_.group() + step % call_.group(); }
  Range tile_of(Index step) const { return piece(tiles() - 1 - step / heads_, kTile) & Range{0, call_.queries}; }

  void start_example(Index example) {
    example_ = example;
    band_ = options_.masks.band_of(example);
    keys_ = piece(block_, block_keys_) & band_.keys;
  }

  // A tile of keys is packed when it is first seen, which may be never; and again if another length cuts it.
  void start_keys(Index number) {
    const Range keys = piece(number, kTile) & keys_, next = piece(number + 1, kTile) & keys_;
    const Index row = keys.begin - keys_.begin;
    const Index before = std::exchange(packed_[row / kTile], keys.size());
    if (before == keys.size()) return;
    pack_keys(keys, row);
    if (before > 0) return;
    for (const Panel& sums : {d_keys_, d_values_}) clear(sums.from(row), std::min(kTile, call_.keys - keys.begin));
    lookahead_.expect(call_.value, example_, key_head_, next);
    lookahead_.expect(call_.key, example_, key_head_, next);
  }

  void write_block(const Sequence& gradient, Panel sums) const {
    const Range all = piece(block_, block_keys_) & Range{0, call_.keys};
    for (Index row = 0; row < all.size(); row += kTile) {
      const Range tile = Range{all.begin + row, all.begin + row + kTile} & all;
      const Rows to = gradient.from(readers_.front(), key_head_, tile.begin);
      if (packed_[row / kTile] > 0) {
        write_rows(to, sums.from(row), tile.size());
      } else {
        clear(to, tile.size());
      }
    }
  }

  void start_queries(Index step) {
    pack_queries(head_of(step), tile_of(step) & band_.queries);
    if (step + 1 == steps_.end) return;
    for (const Sequence* next :
         {&gradients_.d_query_sums, &rows_.remainder, &rows_.output, &rows_.d_output, &call_.query}) {
      if (next != &gradients_.d_query_sums || block_ > 0)
        lookahead_.expect(*next, example_of(step + 1), head_of(step + 1), tile_of(step + 1));
    }
  }

  void take_step(Index step, const Progress* earlier_keys) {
    const Index head = head_of(step);
    const Range tile = tile_of(step), queries = tile & band_.queries, seen = band_.keys_of(queries);
    const Range chain = chain_of(band_, queries, block_keys_);
    if (block_ < chain.begin || block_ >= chain.end) return;
    const bool is_first = block_ == chain.begin, is_last = block_ == chain.end - 1;
    const Sequence& destination = is_last ? gradients_.d_query : gradients_.d_query_sums;
    if (!is_first) earlier_keys->wait_for(step + 1);

    bool is_started = false;
    const auto start_sum = [&] {
      if (is_first) return clear(d_queries_, tile.size());
      read_rows(d_queries_, gradients_.d_query_sums.from(example_, head, tile.begin), tile.size());
    };
    const Range key_tiles = pieces_of(seen & keys_, kTile);
    for (Index number = key_tiles.begin; number < key_tiles.end; ++number) {
      options_.masks.for_each_patch(band_, example_, head, queries, piece(number, kTile) & keys_,
                                    [&](const Patch& patch) {
                                      if (!std::exchange(is_started, true)) {
                                        start_queries(step);
                                        start_sum();
                                        lookahead_.expect(destination, example_, head, tile);
                                      }
                                      start_keys(number);
                                      differentiate(patch, patch.keys.begin - keys_.begin);
                                    });
    }

    if (!is_started) {
      if (!is_first && destination.data == gradients_.d_query_sums.data) return;
      start_sum();
    }
    write_rows(destination.from(example_, head, tile.begin), d_queries_, tile.size());
  }

  const Call& call_;
  const Options& options_;
  const Statistics& statistics_;
  const RowSources& rows_;
  const Gradients& gradients_;
  const std::span<const Index> readers_;
  const Index heads_;  // Of all the readers, that read this key head.
  const Index key_head_, block_, block_keys_;
  const Range steps_;
  const Index dim_, value_dim_;
  const PackedKeys inputs_;  // For the block.
  const Panel d_keys_, d_values_;
  const BothWays queries_, d_outputs_;  // For a step.
  const Panel d_queries_, spare_;
  Index* const packed_;  // How many keys of each tile of the block.
  Index example_ = 0;    // That of the step, with its band, and the block's keys that are within its length.
  Band band_ = {};
  Range keys_;
  SoftmaxGradient softmax_;
  LearnedSums learned_;
  Lookahead lookahead_;
};

// [examples of the keys][blocks]: the tiles of queries whose chains a block is in, and those between them.
std::vector<Range> query_tiles_of_blocks(const BackwardCall& whole, const Blocks& blocks) {
  const Index examples = whole.gradients.d_key.examples.count, tiles = ceil_div(whole.call.queries, kTile);
  if (blocks.count == 1) return std::vector(examples, Range{0, tiles});
  std::vector<Range> found(examples * blocks.count);
  for (Index example = 0; example < examples; ++example) {
    for (const Index reader : whole.gradients.readers_of(example)) {
      const Band band = whole.options.masks.band_of(reader);
      for (Index tile = 0; tile < tiles; ++tile) {
        const Range chain = chain_of(band, piece(tile, kTile), blocks.size * kTile);
        for (Index block = chain.begin; block < chain.end; ++block) {
          Range& own = found[example * blocks.count + block];
          own = own | Range{tile, tile + 1};
        }
      }
    }
  }
  return found;
}

// Calls `work(block, dependencies, scratch)` in parallel. A work item keeps so many `copies` of its keys and values,
// and takes so many `products` for each patch.
template <typename Work>
void for_each_key_block(const BackwardCall& whole, const Workers& workers, Index copies, Index products, Work work) {
  const Call& call = whole.call;
  const Gradients& gradients = whole.gradients;
  gradients.clear_sums(whole.call, workers);

  const Index jobs = gradients.d_key.examples.count * call.key_heads, dim = call.query.width,
              value_dim = call.value.width;
  const Index tile_bytes = kTile * 4 * (copies * words_for(2 * dim + value_dim) + dim + value_dim);
  const double cost = cost_of(call, call.batch, call.queries, call.keys, whole.options.masks.widest(), products / 2.0);
  constexpr Index kNominalThreads = 8;
  const bool learns = gradients.through_changes.has_additions;
  const Index threads = learns ? kNominalThreads : workers.threads_for(cost);
  const Blocks blocks(ceil_div(call.keys, kTile), call.resident_bytes / tile_bytes, jobs, threads);
  const bool shares_bias = gradients.d_bias && gradients.d_bias.matrices() < call.batch * call.heads;
  const Index to_sharer = gradients.d_bias.heads > 1 ? call.key_heads : 1;  // In jobs.
  const std::vector<Range> query_tiles = query_tiles_of_blocks(whole, blocks);
  std::vector<Progress> progress(blocks.count > 1 || shares_bias || learns ? blocks.count * jobs : 0);

  // All heads' first blocks go first. Under a causal mask they are the longest, and their successors seldom wait.
  workers.run(blocks.count * jobs, cost, [&](Index item, Scratch& scratch) {
    const Index block = item / jobs, job = item % jobs, example = job / call.key_heads;
    const Dependencies dependencies = {{progress.empty() ? nullptr : &progress[item]},
                                       block > 0 ? &progress[item - jobs] : nullptr,
                                       shares_bias && job >= to_sharer ? &progress[item - to_sharer] : nullptr,
                                       learns && item > 0 ? &progress[item - 1] : nullptr};
    work({example, job % call.key_heads, block, blocks.size * kTile, query_tiles[example * blocks.count + block]},
         dependencies, scratch);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
