// The forward kernel for short queries, where reading the keys and values is most of the work.
//
// A work item stacks the queries of several heads into one tile (pack-GQA), so a key head is read once for its whole
// group, and takes one split of the keys (split-KV). Splits lie at fixed positions and are merged in order, so results
// depend neither on the threads, nor on the batch, nor on a cache's capacity. Only splits that hold a visible key
// exist.
#pragma once

#include "cpu/kernels/planning.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/stored.h"
#include "cpu/kernels/thin_products.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kSplit = 8 * kTile;

// Neighbouring heads lie side by side in memory, and are fetched together. So many bytes of each key are a long enough
// run for the memory, and two tiles of them fit the L2 cache.
constexpr Index kLongestRun = 4096;

// Row (head - heads.begin) * T + i of the tile belongs to query i of a head, where T is the example's own.
class DecodeItem {
 public:
  DecodeItem(const Call& call, const Options& options, Index example, Range heads, Scratch& scratch)
      : call_(call),
        options_(options),
        band_(options.masks.band_of(example)),
        example_(example),
        length_(call.rows_of(example)),
        heads_(heads),
        key_heads_(pieces_of(heads, call.group())),
        is_thin_(is_thin(call, length_)),
        queries_(Panel::take(scratch, kTile, call.query.width)),
        keys_(Panel::take_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::take(scratch, kTile, call.value.width)),
        scores_(Panel::take_tile(scratch)),
        scales_(Panel::take_tile(scratch)),
        stored_(call, example, band_.lowest) {}

  void run(Range split, const Softmax& softmax) {
    softmax.reset(rows());
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Panel own = queries_.from(row_of(head));
      read_rows(own, call_.query.from(example_, head, 0), band_.queries.end);
      clear(own.from(band_.queries.end), length_ - band_.queries.end);
    }
    const Range seen = band_.keys_of(band_.queries) & split, tiles = pieces_of(seen, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      attend_to(piece(tile, kTile) & band_.keys, piece(tile + 1, kTile) & split & band_.keys, softmax);
    }
  }

 private:
  Index row_of(Index head) const { return (head - heads_.begin) * length_; }
  Index rows() const { return row_of(heads_.end); }

  void attend_to(Range tile, Range next_tile, const Softmax& softmax) {
    Bits visible[kTile] = {}, seen = 0;
    bool is_full[kTile];
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Coverage coverage =
          options_.masks.cover(band_, example_, head, band_.queries, tile, visible + row_of(head));
      if ((is_full[row_of(head)] = coverage == Coverage::kFull)) seen = bits_below(tile.size());
    }
    for (Index row = 0; row < rows(); ++row) seen |= visible[row];
    const Range keys = trim(tile, seen);
    if (keys.empty()) return;
    const auto patch_of = [&](Index head) {
      return Patch{{example_, head, band_.queries, keys}, is_full[row_of(head)] ? nullptr : visible + row_of(head)};
    };

    const bool is_expected = !stored_.next().keys().empty();
    stored_.move_to(keys, next_tile);
    if (!is_expected) {
      stored_.now().fetch(call_.key_scales), stored_.now().fetch(call_.value_scales);
      stream_of(stored_.now(), call_.key).fetch_all();
    }
    multiply_by_keys(keys);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Patch patch = patch_of(head);
      const Panel own = scores_.from(row_of(head));
      apply_scale(options_.changes.scale_of(example_), patch, own);
      options_.changes.finish(patch, own);
      std::fill(own[band_.queries.end], own[length_], -kInfinity);
    }

    float decay[kTile];
    softmax.absorb(scores_.data, rows(), keys.size(), decay);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      options_.dropout.apply(patch_of(head), scores_.from(row_of(head)));
    }
    multiply_by_values(keys, softmax.mixed, decay);
  }

  // `visit` gets each key head, with the tile's rows that it serves.
  template <typename Visit>
  void for_each_key_head(Visit visit) const {
    for (Index key_head = key_heads_.begin; key_head < key_heads_.end; ++key_head) {
      const Range heads = piece(key_head, call_.group()) & heads_;
      visit(key_head, Range{row_of(heads.begin), row_of(heads.end)});
    }
  }

  const float* scales_of(Index key_head) const { return scales_[key_head - key_heads_.begin]; }

  // It ends the last one.
  Stream stream_of(const StoredTile& tile, const Sequence& source) { return tile.stream(source, key_heads_, starts_); }

  // Meanwhile the tile's values are fetched.
  void multiply_by_keys(Range keys) {
    const StoredTile& tile = stored_.now();
    const bool is_latent = call_.value.data == call_.key.data;
    stored_.next().fetch(call_.key_scales);
    tile.read_scales(scales_, call_.key_scales, key_heads_);
    stream_ = is_latent ? stream_of(stored_.next(), call_.key) : stream_of(tile, call_.value);

    for_each_key_head([&](Index key_head, Range rows) {
      const Panel result = scores_.from(rows.begin), queries = queries_.from(rows.begin);
      const Rows source = tile.rows(call_.key, key_head, keys.begin);
      if (is_thin_) {
        dot_rows(result, queries, rows.size(), source, keys.size(), stream_);
      } else {
        stored_.next().announce(call_.key, key_head, lookahead_);
        pack_transposed(keys_, source, keys.size());
        multiply(result, as_is(queries), keys_, {rows.size(), keys.size(), source.width}, assign(), lookahead_);
      }
      if (call_.key_scales.data) scale_columns(result, rows.size(), keys.size(), scales_of(key_head));
    });
  }

  // Meanwhile the next tile's keys are fetched.
  void multiply_by_values(Range keys, Panel mixed, const float* decay) {
    const StoredTile& tile = stored_.now();
    const bool is_latent = call_.value.data == call_.key.data;
    if (!is_latent) stream_ = stream_of(stored_.next(), call_.key);
    stored_.next().fetch(call_.value_scales);
    tile.read_scales(scales_, call_.value_scales, key_heads_);

    for_each_key_head([&](Index key_head, Range rows) {
      const Panel result = mixed.from(rows.begin), weights = scores_.from(rows.begin);
      const Rows source = tile.rows(call_.value, key_head, keys.begin);
      if (call_.value_scales.data) scale_columns(weights, rows.size(), keys.size(), scales_of(key_head));
      if (is_thin_) return mix_rows(result, decay + rows.begin, weights, rows.size(), source, keys.size(), stream_);
      if (!is_latent) stored_.next().announce(call_.value, key_head, lookahead_);
      read_rows(values_, source, keys.size());
      multiply(result, as_is(weights), values_, {rows.size(), source.width, keys.size()},
               rescale_and_add(decay + rows.begin), lookahead_);
    });
  }

  const Call& call_;
  const Options& options_;
  const Band band_;
  const Index example_, length_;
  const Range heads_, key_heads_;
  const bool is_thin_;
  const Panel queries_, keys_, values_, scores_, scales_;
  StoredTiles stored_;
  Stream::Starts starts_;
  Stream stream_;           // For thin products.
  Lookahead lookahead_{2};  // For the others.
};

// The work items of a call, in order. A stack is the heads that share a tile, and it has an item for each split.
struct DecodePlan {
  struct Item {
    Index example;
    Range heads, keys;
    Index stack;
    Range siblings;  // The stack's items, among those that must wait to be merged. Empty if it has only one.
    Index place;     // Its own among those.
  };
  std::vector<Item> items;
  Index stacks = 0, waiting = 0, most_rows = 0;
  double cost = 0;

  DecodePlan(const Call& call, const Masks& masks, const Workers& workers) {
    std::vector<Range> splits(call.batch);
    Index all_splits = 0;
    for (Index example = 0; example < call.batch; ++example) {
      if (!call.is_short(example) || call.rows_of(example) == 0) continue;
      const Band band = masks.band_of(example);
      const Range seen = band.keys_of(band.queries);
      splits[example] = seen.empty() ? Range{0, 1} : pieces_of(seen, kSplit);
      all_splits += splits[example].size();
      cost += cost_of(call, 1, call.rows_of(example), seen.size(), seen.size(), 1);
    }
    for (Index example = 0; example < call.batch; ++example) {
      if (!splits[example].empty()) add(call, example, splits[example], all_splits, workers.threads_for(cost));
    }
  }

 private:
  void add(const Call& call, Index example, Range splits, Index all_splits, Index threads) {
    // A stack holds whole groups of heads if one fits.
    const Index length = call.rows_of(example), fitting = kTile / length, unit = std::min(call.group(), fitting);
    const Index most_units = std::min(fitting / unit, kLongestRun / call.key.head_stride);
    const Blocks blocks(ceil_div(call.heads, unit), most_units, all_splits, threads);
    const Index stack_heads = blocks.size * unit, merged = splits.size() > 1 ? splits.size() : 0;
    most_rows = std::max(most_rows, round_up(stack_heads * length, kLanes));
    for (Index split = splits.begin; split < splits.end; ++split) {
      for (Index number = 0; number < blocks.count; ++number) {
        const Index first = waiting + number * merged;
        items.push_back({example,
                         piece(number, stack_heads) & Range{0, call.heads},
                         piece(split, kSplit),
                         stacks + number,
                         {first, first + merged},
                         first + split - splits.begin});
      }
    }
    stacks += blocks.count, waiting += blocks.count * merged;
  }
};

void run_decode(const Call& call, const Workers& workers) {
  const Options options(call, workers);
  const Epilogue epilogue(call);
  const DecodePlan plan(call, options.masks, workers);

  // Where a stack has several splits, their states wait here for the last one to finish.
  const Index value_dim = call.value.width, stride = Panel::stride_for(value_dim),
              state = plan.most_rows * (2 + stride);
  const std::unique_ptr<float[]> states(new float[plan.waiting * state]);
  std::vector<std::atomic<Index>> finished(plan.waiting ? plan.stacks : 0);
  const auto state_at = [&](Index place) {
    float* first = &states[place * state];
    return Softmax{first, first + plan.most_rows, {first + 2 * plan.most_rows, stride}};
  };

  workers.run(std::ssize(plan.items), plan.cost, [&](Index number, Scratch& scratch) {
    const auto [example, heads, keys, stack, siblings, place] = plan.items[number];
    const Index length = call.rows_of(example), rows = heads.size() * length;
    const Softmax softmax = Softmax::take(scratch, kTile, value_dim);
    DecodeItem(call, options, example, heads, scratch).run(keys, softmax);

    if (!siblings.empty()) {
      state_at(place).copy(softmax, rows);
      if (++finished[stack] < siblings.size()) return;
      softmax.reset(rows);
      for (Index each = siblings.begin; each < siblings.end; ++each) softmax.merge(state_at(each), rows, value_dim);
    }
    for (Index head = heads.begin; head < heads.end; ++head) {
      const Softmax own = softmax.from((head - heads.begin) * length);
      const Index within = options.masks.band_of(example).queries.end;
      clear(own.mixed.from(within), length - within);  // They shared the product with the rows that see values.
      epilogue.write(own, example, head, {0, length});
    }
  });
}

}  // namespace
}  // namespace jax_attn::cpu
