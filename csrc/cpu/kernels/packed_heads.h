// The two products of attention, for a tile whose rows are a few queries of several heads (pack-GQA). Each key head is
// read once for its whole group, from wherever the KV cache keeps it. The decode and sparse kernels share this.
#pragma once

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/skinny_pv.h"
#include "cpu/kernels/skinny_qk.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored_kv.h"

namespace jax_attn::cpu {
namespace {

// Query i of a head is in row (head - heads.begin) * `length` + i.
class PackedHeads {
 public:
  PackedHeads(const Call& call, const ScoreOptions& options, Index example, Range heads, Index length,
              const KvTileIterator& kv_tiles, Scratch& scratch)
      : call_(call),
        length_(length),
        heads_(heads),
        key_heads_(intervals_covering(heads, call.group_size())),
        scale_(options.score_transform.scale_of(example)),
        has_skinny_qk_(uses_skinny_qk(call, call.rows_for_kernel_choice(example))),
        has_few_rows_(has_few_rows(call, call.rows_for_kernel_choice(example))),
        sums_in_order_(call.is_batch_invariant || options.masks.depends_on_head()),
        queries_(Panel::allocate(scratch, kTile + kSpareRows, words_for(call.query.width))),
        keys_(Panel::allocate_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::allocate(scratch, words_for(kTile), call.value.width)),
        scores_(Panel::allocate_tile(scratch, kTile + kSpareRows)),
        scales_(Panel::allocate_tile(scratch)),
        pack_buffer_(Panel::allocate_tile(scratch)),
        kv_tiles_(kv_tiles),
        skinny_buffers_(SkinnyBuffers::allocate(scratch, has_few_rows_ ? rows() : 0, call.value.width)),
        scratch_(scratch) {}

  Index row_of(Index head) const { return (head - heads_.begin) * length_; }
  Index rows() const { return row_of(heads_.end); }

  // The caller packs the queries into this, with `pack_lhs`.
  Panel queries() const { return queries_; }

  // Returns scale * Q K^T for one tile of `keys`. The `next_keys` are prefetched.
  Panel compute_scores(Range keys, Range next_keys) {
    const bool is_prefetched = kv_tiles_.next().keys() == keys;
    kv_tiles_.advance_to(keys, next_keys);
    if (!is_prefetched) start_reading(kv_tiles_.current());
    kv_tiles_.next().prefetch_scales(call_.key_scales);
    has_few_rows_ ? stream_qk() : pack_and_multiply_qk();
    apply_scales(call_.key_scales);
    return scores_;
  }

  // Turns those scores into weights, in place, and updates the statistics. `add_values` must follow.
  void update_softmax(const OnlineSoftmax& softmax) {
    const Index keys = kv_tiles_.current().keys().size();
    softmax.update(scores_.data, rows(), keys, row_scale_);
    if (softmax.rounded_sums.data)
      add_to_row_sums(softmax.rounded_sums, pack_along_keys(scores_, rows(), keys, pack_buffer_), rows(), keys,
                      row_scale_);
  }

  // Rescales the output's accumulator, and adds P V to it.
  void add_values(const OnlineSoftmax& softmax) {
    kv_tiles_.next().prefetch_scales(call_.value_scales);
    apply_scales(call_.value_scales);
    has_few_rows_ ? stream_pv(softmax.output_accumulator, row_scale_)
                  : pack_and_multiply_pv(softmax.output_accumulator, row_scale_);
  }

 private:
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
    // Long steps cost nothing if they are not cut into runs, or if the values are in the cache already.
    const Index step_size = sums_in_order_ || call_.is_latent ? kLongStep : skinny_keys(bytes_of(call_.value.dtype));
    if (values.count % step_size != 0 && !zeros_) {
      zeros_ = scratch_.allocate<std::byte>(values.bytes());
      std::memset(zeros_, 0, values.bytes());
    }
    value_stream_.start(values, step_size, sums_in_order_ ? RowStream::kConsecutive : RowStream::kRuns, zeros_);
    (has_skinny_qk_ ? skinny_qk : ordered_qk)(scores_, queries_, call_.group_size() * length_, key_stream_,
                                              value_stream_, scale_);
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
           {rows.size(), keys.size(), call_.key.width}, assign(scale_), prefetcher_);
    });
  }

  void pack_and_multiply_pv(Panel output_accumulator, const float* row_scale) {
    const KvTile& tile = kv_tiles_.current();
    const Range keys = tile.keys();
    for_each_key_head([&](Index key_head, Range rows) {
      if (!call_.is_latent) kv_tiles_.next().enqueue_prefetch(call_.value, key_head, prefetcher_);
      pack_rhs(values_, tile.rows(call_.value, key_head, keys.begin), keys.size());
      const Panel weights = pack_along_keys(scores_.from(rows.begin), rows.size(), keys.size(), pack_buffer_);
      gemm(output_accumulator.from(rows.begin), untransposed(weights), values_,
           {rows.size(), call_.value.width, keys.size()}, rescale_and_add(row_scale + rows.begin), prefetcher_);
    });
  }

  const Call& call_;
  const Index length_;
  const Range heads_, key_heads_;
  const float scale_;
  const bool has_skinny_qk_, has_few_rows_;
  // Runs make the order of a sum depend on how the tile was trimmed, and so on the masks of the other heads in it.
  const bool sums_in_order_;
  const Panel queries_, keys_, values_, scores_, scales_, pack_buffer_;
  float row_scale_[kTile];
  KvTileIterator kv_tiles_;
  Prefetcher prefetcher_{getenv("FP") ? atoi(getenv("FP")) : 2};
  [[maybe_unused]] GemmScope gemm_scope_;
  // The rest is only used with few rows.
  RowStream key_stream_, value_stream_;
  const SkinnyBuffers skinny_buffers_;
  Scratch& scratch_;
  std::byte* zeros_ = nullptr;  // A row that pads the values.
};

}  // namespace
}  // namespace jax_attn::cpu
