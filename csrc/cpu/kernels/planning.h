// How work is divided. Nothing here changes a bit of any result, so it may depend on the number of threads.
#pragma once

#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Roughly, in multiply-adds: `products` pairs of them for each score, and the traffic of the rows.
double cost_of(const Call& call, Index examples, Index queries, Index keys, Index keys_per_query, double products) {
  constexpr double kCostOfMoving = 12;
  const double scores = double(call.heads) * queries * std::min(keys, keys_per_query);
  const double rows = double(call.heads) * queries + double(call.key_heads) * keys;
  return products * examples * (call.query.width + call.value.width) * (scores + kCostOfMoving * rows);
}

// Cuts each of several equal jobs into blocks of units: as large as `most` allows, unless threads would go short.
struct Blocks {
  Index size, count;

  Blocks(Index units, Index most, Index jobs, Index threads) {
    constexpr Index kItemsPerThread = 4;
    Index wanted = std::max(ceil_div(units, std::max<Index>(most, 1)),
                            threads > 1 ? ceil_div(kItemsPerThread * threads, jobs) : 1);
    // With a few more blocks, perhaps no thread is left idle at the end.
    const Index even = round_up(wanted, threads / std::gcd(jobs, threads));
    if (even <= 2 * wanted && wanted * jobs < 4 * kItemsPerThread * threads) wanted = even;
    size = ceil_div(units, wanted);
    count = ceil_div(units, size);
  }
};

// Some query tiles of one key head. Those are numbered by position first, then by head of the group.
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

  // Counting from the block's first. Tile n has the nth piece of the rows of a work item's panels.
  Tile operator[](Index number) const {
    const Index among_all = tiles.begin + number, group = call.group();
    return {key_head * group + among_all % group, piece(among_all / group, kTile) & Range{0, call.rows_of(example)}};
  }
};

// Calls `work(block, scratch)` in parallel, with blocks for which a work item can keep `row_words` of each query.
template <typename Work>
void for_each_query_block(const Call& call, const Workers& workers, Index row_words, double cost, Work work) {
  // In a ragged batch, the short examples are left to the decode kernel.
  const auto tiles_of = [&](Index example) { return ceil_div(call.rows_of(example), kTile) * call.group(); };
  std::vector<Index> examples;
  Index most_tiles = 0;
  for (Index example = 0; example < call.batch; ++example) {
    if (call.is_ragged && call.is_short(example)) continue;
    examples.push_back(example);
    most_tiles = std::max(most_tiles, tiles_of(example));
  }
  if (examples.empty()) return;
  const Index jobs = std::ssize(examples) * call.key_heads;
  const Blocks blocks(most_tiles, call.resident_bytes / (kTile * 4 * row_words), jobs, workers.threads_for(cost));

  // Under a causal mask the last queries have the most to do, so they go first.
  workers.run(blocks.count * jobs, cost, [&](Index item, Scratch& scratch) {
    const Index block = blocks.count - 1 - item / jobs, job = item % jobs, example = examples[job / call.key_heads];
    const Range tiles = piece(block, blocks.size) & Range{0, tiles_of(example)};
    if (!tiles.empty()) work({call, example, job % call.key_heads, tiles}, scratch);
  });
}

}  // namespace
}  // namespace jax_attn::cpu
