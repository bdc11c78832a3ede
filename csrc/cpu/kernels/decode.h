// The decode kernel: the forward pass for short queries, where reading the keys and values is most of the work.
//
// A work item packs the queries of several heads into one tile (pack-GQA), so that a key head is read once for its
// whole group, and processes some splits of the keys (split-KV). Splits lie at fixed positions and are merged in order,
// so results do not depend on the number of threads, the batch or the KV cache's capacity. Splits outside the range of
// visible keys get no work item.
#pragma once

#include "cpu/kernels/decode_plan.h"
#include "cpu/kernels/packed_heads.h"

namespace jax_attn::cpu {
namespace {

// Consecutive splits of the keys, for one pack of heads.
class DecodeItem {
 public:
  DecodeItem(const Call& call, const ScoreOptions& options, Index example, Range heads, Range splits, Scratch& scratch)
      : options_(options),
        band_(options.masks.band_of(example)),
        example_(example),
        length_(call.rows_of(example)),
        heads_(heads),
        item_keys_(Range{splits.begin * kKeysPerSplit, splits.end * kKeysPerSplit} & band_.keys),
        tile_(call, options, example, heads, length_, {call, example, band_.min_diagonal}, scratch) {
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Panel head_rows = tile_.queries().from(row_of(head));
      pack_lhs(head_rows, call.query.from(example_, head, 0), band_.queries.end);
      clear(head_rows.from(band_.queries.end), length_ - band_.queries.end);
    }
  }

  // Leaves the softmax over one split's keys in `softmax`.
  void run(Index split, const OnlineSoftmax& softmax) {
    softmax.reset(tile_.rows());
    const Range keys = band_.visible_keys(band_.queries) & nth_interval(split, kKeysPerSplit),
                tiles = intervals_covering(keys, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile)
      process_key_tile(nth_interval(tile, kTile) & item_keys_, nth_interval(tile + 1, kTile) & item_keys_, softmax);
  }

 private:
  Index row_of(Index head) const { return tile_.row_of(head); }

  void process_key_tile(Range tile, Range next_tile, const OnlineSoftmax& softmax) {
    // Unless the masks depend on the head, the first head's serve for all.
    const bool has_own_masks = options_.masks.depends_on_head();
    BitMask visible[kTile], any_visible = 0;
    bool is_full[kTile];
    for (Index head = heads_.begin; head < (has_own_masks ? heads_.end : heads_.begin + 1); ++head) {
      BitMask* const bits = visible + row_of(head);
      const Coverage coverage = options_.masks.classify_tile(band_, example_, head, band_.queries, tile, bits);
      is_full[row_of(head)] = coverage == Coverage::kFull;
      if (coverage != Coverage::kPartial)
        std::fill_n(bits, band_.queries.end, coverage == Coverage::kFull ? bits_below(tile.size()) : 0);
      for (Index i = 0; i < band_.queries.end; ++i) any_visible |= bits[i];
    }
    const Range keys = trim_to_visible(tile, any_visible);
    if (keys.empty()) return;
    const auto subtile_of = [&](Index head) {
      const Index row = has_own_masks ? row_of(head) : 0;
      return Subtile{{example_, head, band_.queries, keys}, is_full[row] ? nullptr : visible + row};
    };

    const Panel scores = tile_.compute_scores(keys, next_tile);
    const bool is_unmasked = !has_own_masks && is_full[0] && band_.queries.end == length_;
    const bool keeps_scores = is_unmasked && options_.score_transform.only_masks();
    for (Index head = heads_.begin; head < heads_.end && !keeps_scores; ++head) {
      const Panel head_rows = scores.from(row_of(head));
      options_.score_transform.apply(subtile_of(head), head_rows);
      std::fill(head_rows[band_.queries.end], head_rows[length_], -kInfinity);
    }

    tile_.update_softmax(softmax);
    for (Index head = heads_.begin; head < heads_.end && options_.dropout; ++head)
      options_.dropout.drop(subtile_of(head), scores.from(row_of(head)));
    tile_.add_values(softmax);
  }

  const ScoreOptions& options_;
  const Band band_;
  const Index example_, length_;
  const Range heads_, item_keys_;
  PackedHeads tile_;
};

void run_decode(const Call& call, const Workers& workers) {
  const ScoreOptions options(call, workers);
  const Epilogue epilogue(call);
  const DecodePlan plan(call, options.masks, workers);

  // A head pack with several items saves each split's softmax state here. The item that finishes last merges them.
  const bool has_rounded_sums = epilogue.needs_rounded_sums();
  const Index value_dim = call.value.width, stride = Panel::stride_for(value_dim),
              partial_size = plan.max_rows * (2 + stride + has_rounded_sums * Panel::stride_for(kLanes));
  const std::unique_ptr<float[]> partial_storage(new float[plan.partial_count * partial_size]);
  std::vector<std::atomic<Index>> finished(plan.partial_count ? plan.head_packs : 0);
  const auto partial_at = [&](Index partial_index) {
    float* first = &partial_storage[partial_index * partial_size];
    const Panel outputs = {first + 2 * plan.max_rows, stride};
    return OnlineSoftmax{first, first + plan.max_rows, outputs,
                         has_rounded_sums ? Panel{outputs[plan.max_rows], Panel::stride_for(kLanes)} : Panel{}};
  };

  workers.run(std::ssize(plan.items), plan.cost, [&](Index number, Scratch& scratch) {
    const auto [example, heads, splits, head_pack, partials, partial_index] = plan.items[number];
    const Index length = call.rows_of(example), rows = heads.size() * length;
    const OnlineSoftmax softmax = OnlineSoftmax::allocate(scratch, kTile, value_dim, has_rounded_sums),
                        one_split = OnlineSoftmax::allocate(scratch, kTile, value_dim, has_rounded_sums);
    DecodeItem item(call, options, example, heads, splits, scratch);
    if (partials.empty()) {
      item.run(splits.begin, softmax);
      for (Index split = splits.begin + 1; split < splits.end; ++split) {
        item.run(split, one_split);
        softmax.merge(one_split, rows, value_dim);
      }
    } else {
      for (Index split = splits.begin; split < splits.end; ++split) {
        item.run(split, one_split);
        partial_at(partial_index + split - splits.begin).copy(one_split, rows);
      }
      if ((finished[head_pack] += splits.size()) < partials.size()) return;
      softmax.copy(partial_at(partials.begin), rows);
      for (Index each = partials.begin + 1; each < partials.end; ++each)
        softmax.merge(partial_at(each), rows, value_dim);
    }
    for (Index head = heads.begin; head < heads.end; ++head) {
      const OnlineSoftmax head_rows = softmax.from((head - heads.begin) * length);
      const Index valid_rows = options.masks.band_of(example).queries.end;
      // Padding rows went through P V with the real rows, so they may hold NaN from the values.
      clear(head_rows.output_accumulator.from(valid_rows), length - valid_rows);
      epilogue.write(head_rows, example, head, {0, length}, options.dropout.survivor_scale());
    }
  });
}

}  // namespace
}  // namespace jax_attn::cpu
