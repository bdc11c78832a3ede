// The decode kernel: the forward pass for short queries, where reading the keys and values is most of the work.
//
// A work item packs the queries of several heads into one tile (pack-GQA), so that a key head is read once for its
// whole group, and processes one split of the keys (split-KV). Splits lie at fixed positions and are merged in order,
// so results do not depend on the number of threads, the batch or the KV cache's capacity. Splits outside the range of
// visible keys get no work item.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/scheduling.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/skinny_gemm.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

// Consecutive heads are adjacent in memory, and a work item reads them together. It takes at most this many bytes of
// each key: enough for full memory bandwidth, while two such tiles still fit the L2 cache.
constexpr Index kMaxContiguousBytes = 4096;

// One split of the keys for one pack of heads. Query i of a head is in row (head - heads.begin) * T + i of the tile,
// where T is this example's query length.
class DecodeItem {
 public:
  DecodeItem(const Call& call, const ScoreOptions& options, Index example, Range heads, Scratch& scratch)
      : call_(call),
        options_(options),
        band_(options.masks.band_of(example)),
        example_(example),
        length_(call.rows_of(example)),
        heads_(heads),
        key_heads_(intervals_covering(heads, call.group_size())),
        has_skinny_qk_(uses_skinny_qk(call, call.rows_for_kernel_choice(example))),
        has_few_rows_(has_few_rows(call, call.rows_for_kernel_choice(example))),
        queries_(Panel::allocate(scratch, kTile, words_for(call.query.width))),
        keys_(Panel::allocate_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::allocate(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::allocate_tile(scratch)),
        scales_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        kv_tiles_(call, example, band_.min_diagonal) {}

  void run(Range split, const OnlineSoftmax& softmax) {
    softmax.reset(rows());
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Panel head_rows = queries_.from(row_of(head));
      pack_lhs(head_rows, call_.query.from(example_, head, 0), band_.queries.end);
      clear(head_rows.from(band_.queries.end), length_ - band_.queries.end);
    }
    const Range visible_range = band_.visible_keys(band_.queries) & split,
                tiles = intervals_covering(visible_range, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      process_key_tile(nth_interval(tile, kTile) & band_.keys, nth_interval(tile + 1, kTile) & split & band_.keys,
                       softmax);
    }
  }

 private:
  Index row_of(Index head) const { return (head - heads_.begin) * length_; }
  Index rows() const { return row_of(heads_.end); }

  void process_key_tile(Range tile, Range next_tile, const OnlineSoftmax& softmax) {
    BitMask visible[kTile] = {}, any_visible = 0;
    bool is_full[kTile];
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Coverage coverage =
          options_.masks.classify_tile(band_, example_, head, band_.queries, tile, visible + row_of(head));
      if ((is_full[row_of(head)] = coverage == Coverage::kFull)) any_visible = bits_below(tile.size());
    }
    for (Index row = 0; row < rows(); ++row) any_visible |= visible[row];
    const Range keys = trim_to_visible(tile, any_visible);
    if (keys.empty()) return;
    const auto subtile_of = [&](Index head) {
      return Subtile{{example_, head, band_.queries, keys}, is_full[row_of(head)] ? nullptr : visible + row_of(head)};
    };

    const bool is_prefetched = !kv_tiles_.next().keys().empty();
    kv_tiles_.advance_to(keys, next_tile);
    if (!is_prefetched) {
      kv_tiles_.current().prefetch_scales(call_.key_scales), kv_tiles_.current().prefetch_scales(call_.value_scales);
      stream_of(kv_tiles_.current(), call_.key).prefetch_all();
    }
    compute_qk(keys);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Subtile subtile = subtile_of(head);
      const Panel head_rows = scores_.from(row_of(head));
      options_.score_transform.apply(subtile, head_rows);
      std::fill(head_rows[band_.queries.end], head_rows[length_], -kInfinity);
    }

    float row_scale[kTile];
    softmax.update(scores_.data, rows(), keys.size(), row_scale);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      options_.dropout.apply(subtile_of(head), scores_.from(row_of(head)));
    }
    accumulate_pv(keys, softmax.output_accumulator, row_scale);
  }

  // Calls `visit(key_head, rows)` for each key head, with the tile's rows whose query heads read it.
  template <typename Visit>
  void for_each_key_head(Visit visit) const {
    for (Index key_head = key_heads_.begin; key_head < key_heads_.end; ++key_head) {
      const Range heads = nth_interval(key_head, call_.group_size()) & heads_;
      visit(key_head, Range{row_of(heads.begin), row_of(heads.end)});
    }
  }

  const float* scales_of(Index key_head) const { return scales_[key_head - key_heads_.begin]; }

  // The new stream replaces the previous one, because both use `row_pointers_`.
  StreamPrefetcher stream_of(const KvTile& tile, const TensorView& source) {
    return tile.make_stream(source, key_heads_, row_pointers_);
  }

  // Computes Q K^T into `scores_`, and meanwhile prefetches the same tile's values. With MLA's latent values, which are
  // part of the keys, it prefetches the next tile's keys instead.
  void compute_qk(Range keys) {
    const KvTile& tile = kv_tiles_.current();
    const bool is_latent = call_.value.data == call_.key.data;
    const float scale = options_.score_transform.scale_of(example_);
    kv_tiles_.next().prefetch_scales(call_.key_scales);
    tile.read_scales(scales_, call_.key_scales, key_heads_);
    stream_ = is_latent ? stream_of(kv_tiles_.next(), call_.key) : stream_of(tile, call_.value);

    for_each_key_head([&](Index key_head, Range rows) {
      const Panel result = scores_.from(rows.begin), queries = queries_.from(rows.begin);
      const RowView source = tile.rows(call_.key, key_head, keys.begin);
      if (has_skinny_qk_) {
        skinny_qk(result, queries, rows.size(), source, keys.size(), scale, stream_);
      } else if (has_few_rows_) {
        ordered_qk(result, queries, rows.size(), source, keys.size(), scale, stream_);
      } else {
        kv_tiles_.next().enqueue_prefetch(call_.key, key_head, prefetcher_);
        pack_rhs_transposed(keys_, source, keys.size());
        gemm(result, untransposed(queries), keys_, {rows.size(), keys.size(), source.width}, assign(scale),
             prefetcher_);
      }
      if (call_.key_scales.data) scale_columns(result, rows.size(), keys.size(), scales_of(key_head));
    });
  }

  // Rescales the accumulator and adds P V to it, and meanwhile prefetches the next tile's keys.
  void accumulate_pv(Range keys, Panel output_accumulator, const float* row_scale) {
    const KvTile& tile = kv_tiles_.current();
    const bool is_latent = call_.value.data == call_.key.data;
    if (!is_latent) stream_ = stream_of(kv_tiles_.next(), call_.key);
    kv_tiles_.next().prefetch_scales(call_.value_scales);
    tile.read_scales(scales_, call_.value_scales, key_heads_);

    for_each_key_head([&](Index key_head, Range rows) {
      const Panel result = output_accumulator.from(rows.begin), weights = scores_.from(rows.begin);
      const RowView source = tile.rows(call_.value, key_head, keys.begin);
      if (call_.value_scales.data) scale_columns(weights, rows.size(), keys.size(), scales_of(key_head));
      if (has_few_rows_ && kElementsPerWord == 1)
        return skinny_pv(result, row_scale + rows.begin, weights, rows.size(), source, keys.size(), stream_);
      if (has_few_rows_) {
        pack_rhs(values_, source, keys.size(), stream_);
      } else {
        if (!is_latent) kv_tiles_.next().enqueue_prefetch(call_.value, key_head, prefetcher_);
        pack_rhs(values_, source, keys.size());
      }
      gemm(result, untransposed(pack_along_keys(weights, rows.size(), keys.size(), pack_buffer_)), values_,
           {rows.size(), source.width, keys.size()}, rescale_and_add(row_scale + rows.begin), prefetcher_);
    });
  }

  const Call& call_;
  const ScoreOptions& options_;
  const Band band_;
  const Index example_, length_;
  const Range heads_, key_heads_;
  const bool has_skinny_qk_, has_few_rows_;
  const Panel queries_, keys_, values_, scores_, scales_, pack_buffer_;
  KvTileIterator kv_tiles_;
  StreamPrefetcher::RowPointers row_pointers_;
  StreamPrefetcher stream_;   // With few rows, it runs while the keys and values are read.
  Prefetcher prefetcher_{2};  // With more, it runs during the GEMMs.
};

// The work items of a call, in order. A head pack is the set of heads that share a tile, and has one item for each
// split.
struct DecodePlan {
  struct Item {
    Index example;
    Range heads, keys;
    Index head_pack;
    Range partials;       // The indices of the head pack's partial results. Empty if it has a single split.
    Index partial_index;  // The index of this item's partial result.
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
    const Index pack_heads = blocks.size * unit, partials_per_pack = splits.size() > 1 ? splits.size() : 0;
    max_rows = std::max(max_rows, round_up(pack_heads * length, kLanes));
    for (Index split = splits.begin; split < splits.end; ++split) {
      for (Index number = 0; number < blocks.count; ++number) {
        const Index first = partial_count + number * partials_per_pack;
        items.push_back({example,
                         nth_interval(number, pack_heads) & Range{0, call.heads},
                         nth_interval(split, kKeysPerSplit),
                         head_packs + number,
                         {first, first + partials_per_pack},
                         first + split - splits.begin});
      }
    }
    head_packs += blocks.count, partial_count += blocks.count * partials_per_pack;
  }
};

void run_decode(const Call& call, const Workers& workers) {
  const ScoreOptions options(call, workers);
  const Epilogue epilogue(call);
  const DecodePlan plan(call, options.masks, workers);

  // A head pack with several splits saves each split's softmax state here. The item that finishes last merges them.
  const Index value_dim = call.value.width, stride = Panel::stride_for(value_dim),
              partial_size = plan.max_rows * (2 + stride);
  const std::unique_ptr<float[]> partial_storage(new float[plan.partial_count * partial_size]);
  std::vector<std::atomic<Index>> finished(plan.partial_count ? plan.head_packs : 0);
  const auto partial_at = [&](Index partial_index) {
    float* first = &partial_storage[partial_index * partial_size];
    return OnlineSoftmax{first, first + plan.max_rows, {first + 2 * plan.max_rows, stride}};
  };

  workers.run(std::ssize(plan.items), plan.cost, [&](Index number, Scratch& scratch) {
    const auto [example, heads, keys, head_pack, partials, partial_index] = plan.items[number];
    const Index length = call.rows_of(example), rows = heads.size() * length;
    const OnlineSoftmax softmax = OnlineSoftmax::allocate(scratch, kTile, value_dim);
    DecodeItem(call, options, example, heads, scratch).run(keys, softmax);

    if (!partials.empty()) {
      partial_at(partial_index).copy(softmax, rows);
      if (++finished[head_pack] < partials.size()) return;
      softmax.reset(rows);
      for (Index each = partials.begin; each < partials.end; ++each) softmax.merge(partial_at(each), rows, value_dim);
    }
    for (Index head = heads.begin; head < heads.end; ++head) {
      const OnlineSoftmax head_rows = softmax.from((head - heads.begin) * length);
      const Index valid_rows = options.masks.band_of(example).queries.end;
      // Padding rows went through P V with the real rows, so they may hold NaN from the values.
      clear(head_rows.output_accumulator.from(valid_rows), length - valid_rows);
      epilogue.write(head_rows, example, head, {0, length});
    }
  });
}

}  // namespace
}  // namespace jax_attn::cpu
