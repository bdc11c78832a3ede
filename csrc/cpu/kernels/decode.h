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
#include "cpu/kernels/thin_products.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kSplit = 8 * kTile;

// Neighbouring heads lie side by side in memory. Going through them this many keys at a time, and not a whole tile,
// makes few enough sequential streams for the processor's prefetcher to follow.
constexpr Index kStream = 16;

// Row (head - heads.begin) * T + i of the tile belongs to query i of a head.
class DecodeItem {
 public:
  DecodeItem(const Call& call, const Options& options, Index example, Range heads, Scratch& scratch)
      : call_(call),
        options_(options),
        band_(options.masks.band_of(example)),
        example_(example),
        heads_(heads),
        queries_(Panel::take(scratch, kTile, call.query.width)),
        keys_(Panel::take_tile(scratch, transposed_rows(call.key.width))),
        values_(Panel::take(scratch, kTile, call.value.width)),
        scores_(Panel::take_tile(scratch)) {}

  void run(Range split, const Softmax& softmax) {
    softmax.reset(rows());
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Panel own = queries_.from(row_of(head));
      read_rows(own, call_.query.from(example_, head, 0), band_.queries.end);
      clear(own.from(band_.queries.end), call_.queries - band_.queries.end);
    }
    const Range tiles = pieces_of(band_.keys_of(band_.queries) & split, kTile);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) attend_to(piece(tile, kTile) & band_.keys, softmax);
  }

 private:
  Index row_of(Index head) const { return (head - heads_.begin) * call_.queries; }
  Index rows() const { return row_of(heads_.end); }

  void attend_to(Range tile, const Softmax& softmax) {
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

    multiply_by_keys(keys);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const Patch patch = patch_of(head);
      const Panel own = scores_.from(row_of(head));
      apply_scale(options_.changes.scale_of(example_), patch, own);
      options_.changes.finish(patch, own);
      std::fill(own[band_.queries.end], own[call_.queries], -kInfinity);
    }

    float decay[kTile];
    softmax.absorb(scores_.data, rows(), keys.size(), decay);
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      options_.dropout.apply(patch_of(head), scores_.from(row_of(head)));
    }
    multiply_by_values(keys, softmax.mixed, decay);
  }

  // `visit` gets the tile's rows that a key head serves, and the range and the rows of some of that head's keys or
  // values.
  template <typename Visit>
  void stream(const Sequence& source, Range keys, Visit visit) {
    const Index step = is_thin(call_) ? kStream : kTile;
    const Range key_heads = pieces_of(heads_, call_.group());
    for (Index first = keys.begin; first < keys.end; first += step) {
      for (Index key_head = key_heads.begin; key_head < key_heads.end; ++key_head) {
        const Range heads = piece(key_head, call_.group()) & heads_;
        if (step == kTile) lookahead_.expect(source, example_, key_head, piece(first / kTile + 1, kTile) & band_.keys);
        visit(Range{row_of(heads.begin), row_of(heads.end)}, Range{first, first + step} & keys,
              source.from(example_, key_head, first));
      }
    }
  }

  void multiply_by_keys(Range keys) {
    stream(call_.key, keys, [&](Range rows, Range some, Rows source) {
      const Panel result = scores_.from(rows.begin, some.begin - keys.begin), queries = queries_.from(rows.begin);
      if (is_thin(call_)) return dot_rows(result, queries, rows.size(), source, some.size(), kStream * source.stride);
      pack_transposed(keys_, source, some.size());
      multiply(result, as_is(queries), keys_, {rows.size(), some.size(), source.width}, assign(), lookahead_);
    });
  }

  void multiply_by_values(Range keys, Panel mixed, float* decay) {
    stream(call_.value, keys, [&](Range rows, Range some, Rows source) {
      const Panel result = mixed.from(rows.begin), weights = scores_.from(rows.begin, some.begin - keys.begin);
      if (is_thin(call_)) {
        mix_rows(result, decay + rows.begin, weights, rows.size(), source, some.size(), kStream * source.stride);
        std::fill(decay + rows.begin, decay + rows.end, 1.0f);
      } else {
        read_rows(values_, source, some.size());
        multiply(result, as_is(weights), values_, {rows.size(), source.width, some.size()},
                 rescale_and_add(decay + rows.begin), lookahead_);
      }
    });
  }

  const Call& call_;
  const Options& options_;
  const Band band_;
  const Index example_;
  const Range heads_;
  const Panel queries_, keys_, values_, scores_;
  Lookahead lookahead_{2};
};

// The splits of all examples, in order. Each example has at least one.
struct Splits {
  struct Split {
    Index example;
    Range keys;
  };
  std::vector<Split> all;
  std::vector<Range> of_example;

  Splits(const Call& call, const Masks& masks) {
    for (Index example = 0; example < call.batch; ++example) {
      const Band band = masks.band_of(example);
      const Range seen = band.keys_of(band.queries), numbers = seen.empty() ? Range{0, 1} : pieces_of(seen, kSplit);
      of_example.push_back({std::ssize(all), std::ssize(all) + numbers.size()});
      for (Index number = numbers.begin; number < numbers.end; ++number)
        all.push_back({example, piece(number, kSplit)});
    }
  }
};

[[maybe_unused]] void run_decode(const Call& call, const Workers& workers) {
  const Options options(call, workers);
  const Epilogue epilogue(call);
  const Splits splits(call, options.masks);
  const Index split_count = std::ssize(splits.all), value_dim = call.value.width;
  const double cost = cost_of(call, split_count, std::min(call.keys, kSplit), options.masks.widest(), 1);

  // A stack holds whole groups of heads if one fits.
  const Index fitting = kTile / call.queries, unit = call.group() <= fitting ? call.group() : fitting;
  const Blocks stacks(ceil_div(call.heads, unit), fitting / unit, split_count, workers.threads_for(cost));
  const Index stack_heads = stacks.size * unit, stack_rows = round_up(stack_heads * call.queries, kLanes);

  // Where an example has several splits, their states wait here for the last one to finish.
  const Index waiting = split_count > call.batch ? split_count * stacks.count : 0,
              stride = Panel::stride_for(value_dim);
  const std::unique_ptr<float[]> states(new float[waiting * stack_rows * (2 + stride)]);
  std::vector<std::atomic<Index>> finished(waiting ? call.batch * stacks.count : 0);
  const auto state_of = [&](Index split, Index stack) {
    float* first = &states[(split * stacks.count + stack) * stack_rows * (2 + stride)];
    return Softmax{first, first + stack_rows, {first + 2 * stack_rows, stride}};
  };

  workers.run(split_count * stacks.count, cost, [&](Index item, Scratch& scratch) {
    const Index split = item / stacks.count, stack = item % stacks.count, example = splits.all[split].example;
    const Range heads = piece(stack, stack_heads) & Range{0, call.heads}, siblings = splits.of_example[example];
    const Index rows = heads.size() * call.queries;
    const Softmax softmax = Softmax::take(scratch, kTile, value_dim);
    DecodeItem(call, options, example, heads, scratch).run(splits.all[split].keys, softmax);

    if (siblings.size() > 1) {
      state_of(split, stack).copy(softmax, rows);
      if (++finished[example * stacks.count + stack] < siblings.size()) return;
      softmax.reset(rows);
      for (Index each = siblings.begin; each < siblings.end; ++each)
        softmax.merge(state_of(each, stack), rows, value_dim);
    }
    for (Index head = heads.begin; head < heads.end; ++head) {
      const Softmax own = softmax.from((head - heads.begin) * call.queries);
      const Index length = options.masks.band_of(example).queries.end;
      clear(own.mixed.from(length), call.queries - length);  // They shared the product with the rows that see values.
      epilogue.write(own, example, head, {0, call.queries});
    }
  });
}

}  // namespace
}  // namespace jax_attn::cpu
