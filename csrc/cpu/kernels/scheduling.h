// Divides a call into work items. The division does not affect the results, so it may depend on the number of threads.
#pragma once

#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Estimates a pass's cost in multiply-adds, including its memory traffic. `products` is its number of GEMMs for each
// tile, relative to the forward pass's two.
double estimate_cost(const Call& call, Index examples, Index queries, Index keys, Index keys_per_query,
                     double products) {
  constexpr double kCostOfMemoryTraffic = 12;
  const double scores = double(call.heads) * queries * std::min(keys, keys_per_query);
  const double rows = double(call.heads) * queries + double(call.key_heads) * keys;
  return products * examples * (call.query.width + call.value.width) * (scores + kCostOfMemoryTraffic * rows);
}

// Cuts each of `jobs` equal jobs of `units` into `count` blocks of `size` units. Blocks are as large as `max_size`
// allows, unless there would then be too few to keep the threads busy.
struct BlockPartition {
  Index size, count;

  BlockPartition(Index units, Index max_size, Index jobs, Index threads) {
    constexpr Index kItemsPerThread = 4;
    Index wanted = std::max(ceil_div(units, std::max<Index>(max_size, 1)),
                            threads > 1 ? ceil_div(kItemsPerThread * threads, jobs) : 1);
    // Prefer a few more blocks if that makes the number of work items a multiple of the number of threads.
    const Index balanced = round_up(wanted, threads / std::gcd(jobs, threads));
    if (balanced <= 2 * wanted && wanted * jobs < 4 * kItemsPerThread * threads) wanted = balanced;
    size = ceil_div(units, wanted);
    count = ceil_div(units, size);
  }
};

// Like `Workers::run`, but calls `work(item, has_next, scratch)`. Where there are many items and they
// `are_independent`, a thread takes a streak of consecutive ones. They are adjacent heads, so they share memory pages,
// and an item can prefetch for the next.
template <typename Work>
void run_in_streaks(const Workers& workers, Index count, double cost, bool are_independent, Work work) {
  // Streaks take up to a millisecond or two, and shrink towards the end, so that the threads finish together.
  constexpr double kLongestStreak = 1e8;
  const Index longest = are_independent ? std::min(count * kLongestStreak / std::max(cost, 1.0), double(count)) : 1;
  const Index shares = 4 * workers.threads_for(cost);
  std::vector<Range> streaks;
  for (Index first = 0; first < count; first = streaks.back().end)
    streaks.push_back({first, first + std::max<Index>(std::min((count - first) / shares, longest), 1)});
  workers.run(std::ssize(streaks), cost, [&](Index number, Scratch& scratch) {
    const Range streak = streaks[number];
    for (Index item = streak.begin; item < streak.end; ++item) {
      Scratch reused = scratch;
      work(item, item + 1 < streak.end, reused);
    }
  });
}

// A range of the query tiles that read one key head. Tiles are ordered by position, then by query head within the
// group.
struct QueryBlock {
  const Call& call;
  Index example, key_head;
  Range tiles;

  struct Tile {
    Index head;
    Range queries;
  };

  Index size() const { return tiles.size(); }
  Index rows() const { return size() * kTile; }
  Range queries() const { return {(*this)[0].queries.begin, (*this)[size() - 1].queries.end}; }

  // Tile `number` of the block. In a work item's panels, its rows start at `number` * kTile.
  Tile operator[](Index number) const {
    const Index tile_index = tiles.begin + number, group_size = call.group_size();
    return {key_head * group_size + tile_index % group_size,
            nth_interval(tile_index / group_size, kTile) & Range{0, call.rows_of(example)}};
  }
};

// Calls `work(block, next, scratch)` in parallel for each query block. `next` is the block that the same thread takes
// next, or null. `row_words` is how many 32-bit words a work item keeps for each query, and so limits the block size.
template <typename Work>
void for_each_query_block(const Call& call, const Workers& workers, Index row_words, double cost, Work work) {
  // In a ragged batch, the short examples are left to the decode kernel.
  const auto tiles_of = [&](Index example) { return ceil_div(call.rows_of(example), kTile) * call.group_size(); };
  std::vector<Index> examples;
  Index max_tiles = 0;
  for (Index example = 0; example < call.batch; ++example) {
    if (call.is_ragged && call.is_short(example)) continue;
    examples.push_back(example);
    max_tiles = std::max(max_tiles, tiles_of(example));
  }
  if (examples.empty()) return;
  const Index jobs = std::ssize(examples) * call.key_heads;
  const BlockPartition blocks(max_tiles, call.resident_bytes / (kTile * 4 * row_words), jobs,
                              workers.threads_for(cost));

  // Under a causal mask the last queries have the most work, so they are scheduled first.
  const auto block_of = [&](Index item) {
    const Index block = blocks.count - 1 - item / jobs, job = item % jobs, example = examples[job / call.key_heads];
    return QueryBlock{call, example, job % call.key_heads,
                      nth_interval(block, blocks.size) & Range{0, tiles_of(example)}};
  };
  run_in_streaks(workers, blocks.count * jobs, cost, true, [&](Index item, bool has_next, Scratch& scratch) {
    const QueryBlock block = block_of(item), next = block_of(item + has_next);
    if (block.size() > 0) work(block, has_next && next.size() > 0 ? &next : nullptr, scratch);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
