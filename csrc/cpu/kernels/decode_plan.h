// Divides a call of the decode kernel into work items.
#pragma once

#include "cpu/kernels/masks.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/softmax.h"

namespace jax_attn::cpu {
namespace {

// Consecutive heads are adjacent in memory, and a work item reads them together. It takes at most this many bytes of
// each key, which is a memory page, and enough for full bandwidth.
constexpr Index kMaxContiguousBytes = 4096;

// The work items of a call, in order. A head pack is the set of heads that share a tile. Its items share out its
// splits.
struct DecodePlan {
  struct Item {
    Index example;
    Range heads, splits;
    Index head_pack;
    Range partials;       // The indices of the head pack's partial results. Empty if it has a single item.
    Index partial_index;  // The index of the result of this item's first split.
  };
  std::vector<Item> items;
  Index head_packs = 0, partial_count = 0, max_rows = 0;
  double cost = 0;

  DecodePlan(const Call& call, const Masks& masks, const Workers& workers) {
    std::vector<Range> splits(call.batch);
    Index all_splits = 0;
    for (Index example = 0; example < call.batch; ++example) {
      if (!call.is_short(example) || call.rows_of(example) == 0) continue;
      const Band band = masks.band_of(example);
      const Range visible_range = band.visible_keys(band.queries);
      splits[example] = visible_range.empty() ? Range{0, 1} : intervals_covering(visible_range, kKeysPerSplit);
      all_splits += splits[example].size();
      cost += estimate_cost(call, 1, call.rows_of(example), visible_range.size(), visible_range.size(), 1);
    }
    for (Index example = 0; example < call.batch; ++example) {
      if (!splits[example].empty()) add(call, example, splits[example], all_splits, workers.threads_for(cost));
    }
  }

 private:
  void add(const Call& call, Index example, Range splits, Index all_splits, Index threads) {
    // A head pack holds whole GQA groups, unless not even one group fits a tile.
    const Index length = call.rows_of(example), heads_per_tile = kTile / length,
                unit = std::min(call.group_size(), heads_per_tile);
    const Index max_units = std::min(heads_per_tile / unit, kMaxContiguousBytes / call.key.head_stride);
    const BlockPartition blocks(ceil_div(call.heads, unit), max_units, all_splits, threads);
    // An item's first tile cannot be prefetched, so items are as long as leaves each thread a good many.
    constexpr Index kItemsPerThread = 8;
    const Index most_splits = threads > 1 ? all_splits * blocks.count / (kItemsPerThread * threads) : splits.size();
    const Index item_splits = ceil_div(splits.size(), ceil_div(splits.size(), std::max<Index>(most_splits, 1)));
    const Index pack_heads = blocks.size * unit, partials_per_pack = item_splits < splits.size() ? splits.size() : 0;
    max_rows = std::max(max_rows, round_up(pack_heads * length, kLanes));
    for (Index split = splits.begin; split < splits.end; split += item_splits) {
      for (Index number = 0; number < blocks.count; ++number) {
        const Index first = partial_count + number * partials_per_pack;
        items.push_back({example,
                         nth_interval(number, pack_heads) & Range{0, call.heads},
                         Range{split, split + item_splits} & splits,
                         head_packs + number,
                         {first, first + partials_per_pack},
                         first + split - splits.begin});
      }
    }
    head_packs += blocks.count, partial_count += blocks.count * partials_per_pack;
  }
};

}  // namespace
}  // namespace jax_attn::cpu
