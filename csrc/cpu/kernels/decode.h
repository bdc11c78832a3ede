// The decode kernel: the forward pass for short queries, where reading the keys and values is most of the work.
//
// A work item packs the queries of several heads into one tile (pack-GQA), so that a key head is read once for its
// whole group, and processes some splits of the keys (split-KV). Splits lie at fixed positions and are merged in order,
// so results do not depend on the number of threads, the batch or the KV cache's capacity. Splits outside the range of
// visible keys get no work item.
#pragma once

#include "cpu/kernels/decode_plan.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/skinny_pv.h"
#include "cpu/kernels/skinny_qk.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

// Consecutive splits of the keys, for one pack of heads. Query i of a head is in row (head - heads.begin) * T + i of
// the tile, where T is this example's query length.
class DecodeItem {
 public:
  DecodeItem(const Call& call, const ScoreOptions& options, Index example, Range heads, Range splits, Scratch& scratch)
      : call_(call),
        options_(options),
        band_(options.masks.band_of(example)),
        example_(example),
        length_(call.rows_of(example)),
        heads_(heads),
        key_heads_(intervals_covering(heads, call.group_size())),
        item_keys_(Range{splits.begin * kKeysPerSplit, splits.end * kKeysPerSplit} & band_.keys),
        has_skinny_qk_(uses_skinny_qk(call, call.rows_for_kernel_choice(example))),
        has_few_rows_(has_few_rows(call, call.rows_for_kernel_choice(example))),
        queries_(Panel::allocate(scratch, kTile + kSpareRows, words_for(call.query.width))),
        keys_(Panel::allocate_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::allocate(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::allocate_tile(scratch, kTile + kSpareRows)),
        scales_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        kv_tiles_(call, example, band_.min_diagonal),
        skinny_buffers_(SkinnyBuffers::allocate(scratch, has_few_rows_ ? rows() : 0, call.value.width)),
        scratch_(scratch) {
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Panel head_rows = queries_.from(row_of(head));
      pack_lhs(head_rows, call_.query.from(example_, head, 0), band_.queries.end);
      clear(head_rows.from(band_.queries.end), length_ - band_.queries.end);
    }
  }

  // Leaves the softmax over one split's keys in `softmax`.
  void run(Index split, const OnlineSoftmax& softmax) {
    softmax.reset(rows());
    const Range keys = band_.visible_keys(band_.queries) & nth_interval(split, kKeysPerSplit),
                tiles = intervals_covering(keys, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile)
      process_key_tile(nth_interval(tile, kTile) & item_keys_, nth_interval(tile + 1, kTile) & item_keys_, softmax);
  }

 private:
  Index row_of(Index head) const { return (head - heads_.begin) * length_; }
  Index rows() const { return row_of(heads_.end); }
  bool is_latent() const { return call_.value.data == call_.key.data; }  // MLA's values are part of the keys.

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

    const bool is_prefetched = kv_tiles_.next().keys() == keys;
    kv_tiles_.advance_to(keys, next_tile);
    if (!is_prefetched) start_reading(kv_tiles_.current());
    kv_tiles_.next().prefetch_scales(call_.key_scales);
    has_few_rows_ ? stream_qk() : pack_and_multiply_qk();
    apply_scales(call_.key_scales);
    const bool is_unmasked = !has_own_masks && is_full[0] && band_.queries.end == length_;
    const bool keeps_scores = is_unmasked && options_.score_transform.only_masks();
    for (Index head = heads_.begin; head < heads_.end && !keeps_scores; ++head) {
      const Panel head_rows = scores_.from(row_of(head));
      options_.score_transform.apply(subtile_of(head), head_rows);
      std::fill(head_rows[band_.queries.end], head_rows[length_], -kInfinity);
    }

    float row_scale[kTile];
    softmax.update(scores_.data, rows(), keys.size(), row_scale);
    if (softmax.rounded_sums.data) {
      add_to_row_sums(softmax.rounded_sums, pack_along_keys(scores_, rows(), keys.size(), pack_buffer_), rows(),
                      keys.size(), row_scale);
    }
    for (Index head = heads_.begin; head < heads_.end && options_.dropout; ++head)
      options_.dropout.drop(subtile_of(head), scores_.from(row_of(head)));
    kv_tiles_.next().prefetch_scales(call_.value_scales);
    apply_scales(call_.value_scales);
    has_few_rows_ ? stream_pv(softmax.output_accumulator, row_scale)
                  : pack_and_multiply_pv(softmax.output_accumulator, row_scale);
  }

  // Calls `visit(key_head, rows)` for each key head, with the tile's rows whose query heads read it.
  template <typename Visit>
  void for_each_key_head(Visit visit) const {
    for (Index key_head = key_heads_.begin; key_head < key_heads_.end; ++key_head) {
      const Range heads = nth_interval(key_head, call_.group_size()) & heads_;
      visit(key_head, Range{row_of(heads.begin), row_of(heads.end)});
    }
  }

  // Multiplies the scores or weights by a quantised cache's scales for the keys or the values.
  void apply_scales(const TensorView& scales) {
    if (!scales.data) return;
    const KvTile& tile = kv_tiles_.current();
    tile.read_scales(scales_, scales, key_heads_);
    for_each_key_head([&](Index key_head, Range rows) {
      scale_columns(scores_.from(rows.begin), rows.size(), tile.keys().size(), scales_[key_head - key_heads_.begin]);
    });
  }

  // For a tile that the one before it has not prefetched.
  void start_reading(const KvTile& tile) {
    tile.prefetch_scales(call_.key_scales), tile.prefetch_scales(call_.value_scales);
    if (has_few_rows_) return start_key_stream(tile);
    for (Index key_head = key_heads_.begin; key_head < key_heads_.end; ++key_head) {
      tile.enqueue_prefetch(call_.key, key_head, prefetcher_);
      prefetcher_.issue_all();
    }
  }

  void start_key_stream(const KvTile& tile) {
    const Index step_size = has_skinny_qk_ ? skinny_keys(bytes_of(call_.key.dtype)) : kLanes;
    key_stream_.start(tile.rows(call_.key, key_heads_), step_size,
                      has_skinny_qk_ ? RowStream::kRuns : RowStream::kConsecutive);
  }

  // Computes Q K^T into `scores_`. The prefetches run on into the same tile's values.
  void stream_qk() {
    const HeadRows values = kv_tiles_.current().rows(call_.value, key_heads_);
    // Runs make the order of the sum depend on how the tile was trimmed, and so on the masks of the other heads in it.
    const bool is_in_order = call_.is_batch_invariant || options_.masks.depends_on_head();
    // Long steps cost nothing if they are not cut into runs, or if the values are in the cache already.
    const Index step_size = is_in_order || is_latent() ? kLongStep : skinny_keys(bytes_of(call_.value.dtype));
    if (values.count % step_size != 0 && !zeros_) {
      zeros_ = scratch_.allocate<std::byte>(values.bytes());
      std::memset(zeros_, 0, values.bytes());
    }
    value_stream_.start(values, step_size, is_in_order ? RowStream::kConsecutive : RowStream::kRuns, zeros_);
    (has_skinny_qk_ ? skinny_qk : ordered_qk)(scores_, queries_, call_.group_size() * length_, key_stream_,
                                              value_stream_, options_.score_transform.scale_of(example_));
  }

  // Rescales the accumulator and adds P V to it. The prefetches run on into the next tile's keys.
  void stream_pv(Panel output_accumulator, const float* row_scale) {
    start_key_stream(kv_tiles_.next());
    skinny_pv(output_accumulator, row_scale, scores_, call_.group_size() * length_, value_stream_, key_stream_,
              skinny_buffers_);
  }

  // The same two steps with more rows, which are worth packing for. The GEMMs prefetch the next tile.
  void pack_and_multiply_qk() {
    const KvTile& tile = kv_tiles_.current();
    const Range keys = tile.keys();
    for_each_key_head([&](Index key_head, Range rows) {
      kv_tiles_.next().enqueue_prefetch(call_.key, key_head, prefetcher_);
      pack_rhs_transposed(keys_, tile.rows(call_.key, key_head, keys.begin), keys.size());
      gemm(scores_.from(rows.begin), untransposed(queries_.from(rows.begin)), keys_,
           {rows.size(), keys.size(), call_.key.width}, assign(options_.score_transform.scale_of(example_)),
           prefetcher_);
    });
  }

  void pack_and_multiply_pv(Panel output_accumulator, const float* row_scale) {
    const KvTile& tile = kv_tiles_.current();
    const Range keys = tile.keys();
    for_each_key_head([&](Index key_head, Range rows) {
      if (!is_latent()) kv_tiles_.next().enqueue_prefetch(call_.value, key_head, prefetcher_);
      pack_rhs(values_, tile.rows(call_.value, key_head, keys.begin), keys.size());
      const Panel weights = pack_along_keys(scores_.from(rows.begin), rows.size(), keys.size(), pack_buffer_);
      gemm(output_accumulator.from(rows.begin), untransposed(weights), values_,
           {rows.size(), call_.value.width, keys.size()}, rescale_and_add(row_scale + rows.begin), prefetcher_);
    });
  }

  const Call& call_;
  const ScoreOptions& options_;
  const Band band_;
  const Index example_, length_;
  const Range heads_, key_heads_, item_keys_;
  const bool has_skinny_qk_, has_few_rows_;
  const Panel queries_, keys_, values_, scores_, scales_, pack_buffer_;
  KvTileIterator kv_tiles_;
  Prefetcher prefetcher_{2};
  [[maybe_unused]] GemmScope gemm_scope_;
  // The rest is only used with few rows.
  RowStream key_stream_, value_stream_;
  const SkinnyBuffers skinny_buffers_;
  Scratch& scratch_;
  std::byte* zeros_ = nullptr;  // A row that pads the values.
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
