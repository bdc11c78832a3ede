// What the two Hopper backward kernels share: a block's work tile, its loads, and the accumulation of dQ.
//
// Warps have three roles. The producer warp loads, the consumer warpgroups compute, and the dQ writer warp adds each
// step's dQ, unscaled, to its accumulator in global memory.
#pragma once

#include "attention/query_gradient.cuh"
#include "attention/semaphore.cuh"
#include "attention/softmax_gradient.cuh"
#include "attention/tile_scheduler.cuh"
#include "sm90/copy.cuh"
#include "sm90/mma.cuh"

// The block's work tile, mask and iterator. Each warp constructs its own copy.
struct BlockInfo {
  const WorkTile work;
  const Range heads;
  const Mask mask;
  GroupTileIterator iterator;

  DEVICE BlockInfo(const Parameters& p, unsigned block_id)
      : work(work_tile_at</*kLastTileFirst=*/Options::kReproducible>(p, block_id)),
        heads{work.head * p.heads_per_block, (work.head + 1) * p.heads_per_block},
        mask(p, work.example),
        iterator(mask, work.tile, heads) {}

  DEVICE int first_key() const { return work.tile * Tiles::kKeys; }
  DEVICE TileCoord tile_coord(GroupTileIterator::Step step) const {
    return {work.example, step.head, step.index * Tiles::kQueries};
  }
};

// The producer's loads. The GEMMs sum over both keys and queries, so all four inputs must be zero beyond their lengths.
class BackwardLoader {
 public:
  DEVICE BackwardLoader(const Parameters& p, const BlockInfo& block, Mbarrier& private_barrier)
      : p_(p), block_(block), loader_(private_barrier) {}

  template <class KeyTile, class ValueTile>
  DEVICE void load_keys_and_values(KeyTile keys, ValueTile values, Mbarrier& full) {
    auto load = [&](auto tile, const TensorMap& map, int example) {
      const TileCoord coord = {example, int(unsigned(block_.heads.begin) / p_.group_size), block_.first_key()};
      loader_.load_zero_padded<Options::kKeyLengths>(tile, map, coord, block_.mask.key_length, p_.keys, full);
    };
    load(keys, p_.key_map, key_example(p_, block_.work.example));
    load(values, p_.value_map, value_example(p_, block_.work.example));
  }

  template <class Tile>
  DEVICE void load_query_rows(Tile tile, const TensorMap& map, TileCoord coord, Mbarrier& full) {
    loader_.load_zero_padded<Options::kQueryLengths>(tile, map, coord, block_.mask.query_length, p_.queries, full);
  }

 private:
  const Parameters& p_;
  const BlockInfo& block_;
  TmaLoader loader_;
};

// A query tile's BackwardStatistics in shared memory, laid out so that one load reads a field of two neighbouring
// queries.
struct alignas(8) SharedStatistics {
  float shift[Tiles::kQueries], log2_sum[Tiles::kQueries], delta[Tiles::kQueries];
  bool has_shift;  // Whether any row has a nonzero shift.

  // All lanes of one warp must call this together.
  DEVICE void load(const Parameters& p, TileCoord coord) {
    bool any = false;
    UNROLLED_FOR (int first = 0; first < Tiles::kQueries; first += 32) {
      const int query = first + lane_index();
      const BackwardStatistics loaded = BackwardStatistics::load(p, coord.example, coord.head, coord.row + query);
      shift[query] = loaded.shift, log2_sum[query] = loaded.log2_sum, delta[query] = loaded.delta;
      any |= loaded.shift != 0;
    }
    any = warp_any(any);
    if (lane_index() == 0) has_shift = any;
  }

  DEVICE BackwardStatistics row(int query) const { return {shift[query], log2_sum[query], delta[query]}; }

  DEVICE BackwardStatistics row_from_pair(int even_query, bool is_odd) const {
    auto get = [&](const float* field) {
      const float2 pair = *reinterpret_cast<const float2*>(field + even_query);
      return is_odd ? pair.y : pair.x;
    };
    return {get(shift), get(log2_sum), get(delta)};
  }
};

// With kViaSharedMemory, the consumers write dQ to shared memory, and the dQ writer adds it to the accumulator by TMA.
// Otherwise the consumers add it from their registers with atomics. If that must be reproducible, the dQ writer
// acquires the semaphore for them, and the pipeline is reversed: the dQ writer signals when the consumers may add.
constexpr bool kViaSharedMemory = Tiles::kDqViaShared;
constexpr bool kHasWriterWarp = kViaSharedMemory || Options::kReproducible;
static_assert(!kViaSharedMemory || kUsesVectorAtomics);

// A staged tile of dQ, in the accumulator's fragment order. It is not swizzled, since that order has no bank conflicts.
using QueryGradientTile = SharedTile<float, Tiles::kQueries, Tiles::kHeadDim>;

DEVICE void init_query_gradient_pipeline(Pipeline<1>& pipeline) {
  pipeline.init(kViaSharedMemory ? kConsumerWarps : 1, kViaSharedMemory ? 1 : kConsumerWarps);
}

// A consumer warp's end of the dQ pipeline. In each step it calls `acquire`, then `store`, then `release`.
class QueryGradientStore {
 public:
  DEVICE QueryGradientStore(Pipeline<1>& pipeline, QueryGradientTile tile) : state_(pipeline), tile_(tile) {}

  DEVICE void acquire() const {
    if constexpr (kHasWriterWarp) state_.acquire();
  }

  // The warp's fragment begins at `row` and `column` of the step's tile.
  template <int kWidth>
  DEVICE void store(const Parameters& p, const BlockInfo& block, GroupTileIterator::Step step, int row, int column,
                    const Fragment<16, kWidth>& gradient) const {
    if constexpr (kViaSharedMemory) {
      const unsigned first = tile_.base + (row * Tiles::kHeadDim + 16 * column + 4 * lane_index()) * sizeof(float);
      UNROLLED_FOR (int n = 0; n < kWidth / 8; ++n) {
        auto word = [&](int i) { return __float_as_uint(gradient.values[0][4 * n + i]); };
        store_shared(first + n * kFloatsPerBlock * sizeof(float), {word(0), word(1), word(2), word(3)});
      }
    } else {
      const TileCoord coord = block.tile_coord(step);
      atomic_add_query_gradient(p, block.mask, coord.example, coord.head, coord.row + row, column, gradient);
    }
  }

  DEVICE void release() {
    if constexpr (kViaSharedMemory) fence_proxy_async_shared();
    if constexpr (kHasWriterWarp) state_.release();
  }

 private:
  PipelineState<kViaSharedMemory ? Role::kWriter : Role::kReader, 1> state_;
  const QueryGradientTile tile_;
};

// The dQ writer's main loop. The accumulator's tensor map has the axes (float within a block, block column, block row,
// example * heads + head).
DEVICE void write_query_gradients(const Parameters& p, unsigned block_id, Pipeline<1>& pipeline,
                                  QueryGradientTile tile) {
  BlockInfo block(p, block_id);
  PipelineState<kViaSharedMemory ? Role::kReader : Role::kWriter, 1> state(pipeline);

  while (const GroupTileIterator::Step step = block.iterator.next()) {
    const Semaphore semaphore(p, block.work.example, step.head, step.index, block.work.tile);
    if constexpr (Options::kReproducible) semaphore.wait(block.mask);
    if constexpr (kViaSharedMemory) {
      if constexpr (Options::kReproducible) fence_proxy_async_global();
      state.acquire();
      if (elect_one()) {
        const TileCoord coord = {block.work.example * p.heads + step.head, step.index * (Tiles::kQueries / 16), 0};
        tma_store<TmaStoreOp::kReduceAdd>(p.d_query_map, coord, 0, tile.base);
        tma_store_commit();
      }
      tma_store_wait();
      state.release();
      if constexpr (Options::kReproducible) tma_store_wait_complete();
    } else {
      state.release();
      state.acquire();
    }
    if constexpr (Options::kReproducible) semaphore.signal();
  }
}

// Makes each warp's stores of P and dS to shared memory visible to the wgmma of all consumers.
DEVICE void publish_scores() {
  fence_proxy_async_shared();
  sync_consumers();
}
