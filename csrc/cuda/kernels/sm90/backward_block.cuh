// What the two Hopper backward kernels have in common: a block's work, the rows' statistics, and the way out for dQ.
//
// The producer warp loads. A second warp, the dQ writer, adds each step's dQ, unscaled, to its sums in global memory.
#pragma once

#include "attention/query_gradient.cuh"
#include "attention/schedule.cuh"
#include "attention/semaphore.cuh"
#include "attention/softmax_gradient.cuh"
#include "sm90/copy.cuh"
#include "sm90/mma.cuh"

// What all three roles know of the block.
struct Block {
  const Work work;
  const Range heads;
  const Mask mask;
  GroupWalk walk;

  DEVICE Block(const Parameters& p, unsigned ticket)
      : work(locate</*kLastTileFirst=*/Options::kReproducible>(p, ticket)),
        heads{work.head * p.heads_per_block, (work.head + 1) * p.heads_per_block},
        mask(p, work.example),
        walk(mask, work.tile, heads) {}

  DEVICE int first_key() const { return work.tile * Tiles::kKeys; }
  DEVICE Corner corner_of(GroupWalk::Step step) const {
    return {work.example, step.head, step.index * Tiles::kQueries};
  }
};

// The producer's loads. Products sum over both keys and queries, so all four inputs must be clean beyond their lengths.
class BlockLoader {
 public:
  DEVICE BlockLoader(const Parameters& p, const Block& block, Mbarrier& own) : p_(p), block_(block), loader_(own) {}

  template <class KeyTile, class ValueTile>
  DEVICE void load_keys_and_values(KeyTile keys, ValueTile values, Mbarrier& full) {
    auto load = [&](auto tile, const TensorMap& map, int example) {
      const Corner corner = {example, int(unsigned(block_.heads.begin) / p_.group), block_.first_key()};
      loader_.load_clean<Options::kKeyLengths>(tile, map, corner, block_.mask.key_length, p_.keys, full);
    };
    load(keys, p_.key_map, key_example(p_, block_.work.example));
    load(values, p_.value_map, value_example(p_, block_.work.example));
  }

  template <class Tile>
  DEVICE void load_rows(Tile tile, const TensorMap& map, Corner corner, Mbarrier& full) {
    loader_.load_clean<Options::kQueryLengths>(tile, map, corner, block_.mask.query_length, p_.queries, full);
  }

 private:
  const Parameters& p_;
  const Block& block_;
  Loader loader_;
};

// A tile's RowStatistics, laid out so that a thread can read those of two queries at once.
struct alignas(8) Statistics {
  float shift[Tiles::kQueries], log2_sum[Tiles::kQueries], delta[Tiles::kQueries];
  bool shifted;  // Whether any row has a shift.

  // By one whole warp.
  DEVICE void load(const Parameters& p, Corner corner) {
    bool any = false;
    UNROLLED_FOR (int first = 0; first < Tiles::kQueries; first += 32) {
      const int query = first + lane_index();
      const RowStatistics row = RowStatistics::load(p, corner.example, corner.head, corner.row + query);
      shift[query] = row.shift, log2_sum[query] = row.log2_sum, delta[query] = row.delta;
      any |= row.shift != 0;
    }
    any = any_lane(any);
    if (lane_index() == 0) shifted = any;
  }

  DEVICE RowStatistics of(int query) const { return {shift[query], log2_sum[query], delta[query]}; }

  DEVICE RowStatistics of_pair(int even_query, bool next) const {
    auto get = [&](const float* field) {
      const float2 pair = *reinterpret_cast<const float2*>(field + even_query);
      return next ? pair.y : pair.x;
    };
    return {get(shift), get(log2_sum), get(delta)};
  }
};

// Where dQ has no room in shared memory, the consumers add it from their registers. If they must do that in order, the
// dQ writer holds the semaphore for them, and its pipeline runs the other way: it carries permission.
constexpr bool kStaged = Tiles::kStagesQueryGradient, kHasWriter = kStaged || Options::kReproducible;
static_assert(!kStaged || kAddsFour);

// A tile of dQ's sums, in their order. It has no swizzle, and needs none.
using QueryGradientTile = SharedTile<float, Tiles::kQueries, Tiles::kHeadDim>;

DEVICE void initialise_query_gradient(Pipeline<1>& pipeline) {
  pipeline.initialise(kStaged ? kConsumerWarps : 1, kStaged ? 1 : kConsumerWarps);
}

// A consumer warp's end of that pipeline. In each step it calls `acquire`, then `send`, then `release`.
class QueryGradientSender {
 public:
  DEVICE QueryGradientSender(Pipeline<1>& pipeline, QueryGradientTile tile) : slot_(pipeline), tile_(tile) {}

  DEVICE void acquire() const {
    if constexpr (kHasWriter) slot_.acquire();
  }

  // The warp's fragment begins at `row` and `column` of the step's tile.
  template <int kWidth>
  DEVICE void send(const Parameters& p, const Block& block, GroupWalk::Step step, int row, int column,
                   const Fragment<16, kWidth>& gradient) const {
    if constexpr (kStaged) {
      const unsigned first = tile_.base + (row * Tiles::kHeadDim + 16 * column + 4 * lane_index()) * sizeof(float);
      UNROLLED_FOR (int n = 0; n < kWidth / 8; ++n) {
        auto word = [&](int i) { return __float_as_uint(gradient.values[0][4 * n + i]); };
        store_shared(first + n * kBlockFloats * sizeof(float), {word(0), word(1), word(2), word(3)});
      }
    } else {
      const Corner corner = block.corner_of(step);
      add_query_gradient(p, block.mask, corner.example, corner.head, corner.row + row, column, gradient);
    }
  }

  DEVICE void release() {
    if constexpr (kStaged) fence_for_async_units();
    if constexpr (kHasWriter) slot_.release();
  }

 private:
  Cursor<kStaged ? Role::kWriter : Role::kReader, 1> slot_;
  const QueryGradientTile tile_;
};

// The dQ writer. The sums' tensor map has the axes (float, block across, block down, head of any example).
DEVICE void write_query_gradients(const Parameters& p, unsigned ticket, Pipeline<1>& pipeline, QueryGradientTile tile) {
  Block block(p, ticket);
  Cursor<kStaged ? Role::kReader : Role::kWriter, 1> slot(pipeline);

  while (const GroupWalk::Step step = block.walk.next()) {
    const Semaphore semaphore(p, block.work.example, step.head, step.index, block.work.tile);
    if constexpr (Options::kReproducible) semaphore.wait(block.mask);
    if constexpr (kStaged) {
      if constexpr (Options::kReproducible) fence_global_for_async_units();
      slot.acquire();
      if (elected()) {
        const Corner corner = {block.work.example * p.heads + step.head, step.index * (Tiles::kQueries / 16), 0};
        tma_write<Write::kAdd>(p.d_query_map, corner, 0, tile.base);
        tma_commit();
      }
      finish_reading();
      slot.release();
      if constexpr (Options::kReproducible) finish_writing();
    } else {
      slot.release();
      slot.acquire();
    }
    if constexpr (Options::kReproducible) semaphore.signal();
  }
}

// Hands what each warp has written of P and dS to the products of all.
DEVICE void exchange_scores() {
  fence_for_async_units();
  sync_consumers();
}
