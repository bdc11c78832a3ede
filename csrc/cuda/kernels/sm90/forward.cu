// The forward pass on wgmma, for Hopper.
//
// The kernel is persistent: a block fetches query tiles from an atomic counter, longest first. The producer warp loads
// Q, K and V by TMA. Each consumer warpgroup owns 64 queries. As in FlashAttention-3, softmax and GEMMs overlap in two
// ways:
//
//   - a warpgroup issues the next S = Q K^T together with the previous O += P V, and runs the softmax during P V;
//   - the warpgroups take turns to issue their GEMMs (ping-pong), so one's softmax runs during another's GEMMs.
#include "attention/softmax.cuh"
#include "attention/split_kv.cuh"
#include "attention/tile_iterator.cuh"
#include "attention/tile_scheduler.cuh"
#include "sm90/copy.cuh"
#include "sm90/mma.cuh"

static_assert(Tiles::kQueries == 64 * kConsumerWarpgroups);

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;

using Scores = Fragment<16, Tiles::kKeys>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

// One tile of queries against one split of the keys. `head` is the first of the packed heads. A negative `split` means
// that no work is left.
struct alignas(16) SplitWorkTile : WorkTile {
  int split;
};

// The producer writes every pipeline, and the consumers read them.
struct SharedStorage {
  StageBuffers<QueryTile> queries;
  StageBuffers<KeyTile, Tiles::kStages> keys;
  StageBuffers<ValueTile, Tiles::kStages> values;
  StageBuffers<OutputTile, Tiles::kOutputViaShared> outputs;
  SplitWorkTile work;  // Guarded by query_pipeline, like the queries.
  Pipeline<1> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline, value_pipeline;
  Mbarrier loader_barrier;
};
static_assert(sizeof(SharedStorage) <= Tiles::kSharedBytes);

DEVICE SplitWorkTile fetch_next_work(const Parameters& p) {
  unsigned index = 0;
  if (lane_index() == 0) index = atomicAdd(p.work_counter, 1);
  index = warp_uniform(index);
  if (index >= p.work_tiles) return {{}, -1};
  const unsigned splits = Tiles::kSplitKv ? p.splits : 1;
  WorkTile tile = work_tile_at</*kLastTileFirst=*/Options::kRight>(p, index / splits);
  tile.head *= Tiles::kPackedHeads;
  return {tile, int(index % splits)};
}

DEVICE TileIterator<Along::kKeys> make_tile_iterator(const Parameters& p, const Mask& mask, SplitWorkTile work) {
  TileIterator<Along::kKeys> iterator(mask, work.tile);
  if constexpr (Tiles::kSplitKv) iterator.restrict_to_split(work.split, p.splits);
  return iterator;
}

// The tile's coordinates in Q's tensor map. With pack-GQA, that map's head and row axes are swapped.
DEVICE TileCoord query_coord(SplitWorkTile work) {
  const int query = query_tile_range(work.tile).begin;
  return Tiles::kPackedHeads == 1 ? TileCoord{work.example, work.head, query}
                                  : TileCoord{work.example, query, work.head};
}

// Loads tiles in the order of their use: K runs one tile ahead of V, and a work tile's first K is requested before the
// previous work tile is done.
DEVICE void producer_mainloop(const Parameters& p, SharedStorage& shared) {
  PipelineWriter<1> queries(shared.query_pipeline);
  PipelineWriter<Tiles::kStages> keys(shared.key_pipeline), values(shared.value_pipeline);
  TmaLoader loader(shared.loader_barrier);

  for (SplitWorkTile work = fetch_next_work(p); work.split >= 0; work = fetch_next_work(p)) {
    const Mask mask(p, work.example);
    const int key_head = unsigned(work.head) / p.group_size;
    auto tile_coord = [&](int example, TileInfo tile_info) {
      return TileCoord{example, key_head, tile_info.index * Tiles::kKeys};
    };
    auto load_keys = [&](TileInfo tile_info) {
      keys.acquire();
      loader.load(shared.keys[keys.stage()], p.key_map, tile_coord(key_example(p, work.example), tile_info),
                  keys.full());
      keys.release();
    };

    auto iterator = make_tile_iterator(p, mask, work);
    TileInfo tile_info = iterator.next(work.head);
    if (tile_info) load_keys(tile_info);

    queries.acquire();
    if (elect_one()) shared.work = work;
    if (tile_info) loader.load(shared.queries[0], p.query_map, query_coord(work), queries.full());
    queries.release();

    while (tile_info) {
      const TileInfo next = iterator.next(work.head);
      if (next) load_keys(next);
      // Only V needs zeros beyond its length. Padding in Q and K reaches only scores that are discarded.
      values.acquire();
      loader.load_zero_padded<Options::kKeyLengths>(shared.values[values.stage()], p.value_map,
                                                    tile_coord(value_example(p, work.example), tile_info),
                                                    mask.key_length, p.keys, values.full());
      values.release();
      tile_info = next;
    }
  }

  queries.acquire();
  if (elect_one()) shared.work.split = -1;
  queries.release();
}

// Makes the warpgroups take turns at the tensor cores. Each waits at its own named barrier, which its predecessor
// signals.
class PingPong {
 public:
  DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kConsumerWarpgroups - 1) signal_next();
  }
  DEVICE void wait() const {
    if constexpr (Tiles::kPingPong) named_barrier_sync<256>(kFirstPingPong + warpgroup_);
  }
  DEVICE void signal_next() const {
    if constexpr (Tiles::kPingPong) {
      named_barrier_arrive<256>(kFirstPingPong + (warpgroup_ + 1 == kConsumerWarpgroups ? 0 : warpgroup_ + 1));
    }
  }

 private:
  const int warpgroup_;
};

DEVICE void consumer_mainloop(const Parameters& p, SharedStorage& shared, int warp) {
  PipelineReader<1> queries(shared.query_pipeline);
  PipelineReader<Tiles::kStages> keys(shared.key_pipeline), values(shared.value_pipeline);
  const PingPong ping_pong(warp / 4);

  while (true) {
    queries.acquire();
    const SplitWorkTile work = shared.work;
    if (work.split < 0) break;

    const Mask mask(p, work.example);
    const ScoreTransform transform(p, work.example);
    auto iterator = make_tile_iterator(p, mask, work);
    auto coords_at = [&](int key) { return ScoreCoords(work.head, work.tile * Tiles::kQueries + 16 * warp, key); };

    OnlineSoftmax<ScoreCoords> softmax(transform);
    Scores scores;
    Fragment<16, Tiles::kValueDim> output_accumulator;
    output_accumulator.clear();

    auto start_scores = [&] {
      gemm_async<Accumulate::kNo>(scores, shared_operand<Major::kK>(shared.queries[0], warp / 4 * 64),
                                  shared_operand<Major::kK>(shared.keys[keys.stage()]));
    };
    // Waits for S, but not for a P V that was issued after it, and turns S into weights.
    auto softmax_step = [&](TileInfo tile_info, auto output_in_flight) {
      const auto tile = transform.start_tile(tile_info, coords_at(tile_info.index * Tiles::kKeys), mask);
      gemm_wait<output_in_flight.value>(scores);
      keys.release();
      transform.apply(scores, tile, mask);
      softmax.update(scores);
      if constexpr (Options::kDropout) softmax.add_rounded_weights(scores);
      apply_dropout(p, work.example, scores, tile.coords);
    };
    // Converts the weights to P V's A operand. Taking their rounded sums here reuses that conversion, and keeps the
    // sums' mma.sync from queueing behind this warpgroup's wgmma. With dropout, the sums had to be taken before it.
    auto round_weights = [&] {
      if constexpr (!Options::kDropout) softmax.add_rounded_weights(scores);
      return RegisterOperand(scores);
    };
    auto start_output = [&](RegisterOperand<Tiles::kKeys> weights) {
      if constexpr (Tiles::kRescaleEarly) softmax.rescale_output(output_accumulator);
      values.acquire();
      gemm_async<Accumulate::kYes>(output_accumulator, weights,
                                   shared_operand<Major::kMN>(shared.values[values.stage()]));
    };

    // Finds the next tile and waits for its keys. The branch also keeps ptxas from moving the wait for P V ahead of the
    // softmax that should overlap it.
    auto acquire_next_keys = [&] {
      const TileInfo tile_info = iterator.next(work.head);
      if (tile_info) keys.acquire();
      return tile_info;
    };

    if (TileInfo tile_info = acquire_next_keys()) {
      start_scores();
      softmax_step(tile_info, BoolConstant<false>{});
      RegisterOperand weights = round_weights();

      for (tile_info = acquire_next_keys(); tile_info;) {
        ping_pong.wait();
        start_scores();
        start_output(weights);
        ping_pong.signal_next();

        softmax_step(tile_info, BoolConstant<true>{});
        fence_operand(scores);
        tile_info = acquire_next_keys();

        gemm_wait<0>(output_accumulator, scores);
        values.release();
        weights = round_weights();
        if constexpr (!Tiles::kRescaleEarly) softmax.rescale_output(output_accumulator);
      }

      queries.release();
      start_output(weights);
      gemm_wait<0>(output_accumulator);
      values.release();
    } else {
      queries.release();
    }

    // The epilogue.
    const QueryRows query_rows = QueryRows::for_example(p, work.example);
    softmax.finalize(p, work.example, work.split, mask, coords_at(0), output_accumulator, query_rows);
    if constexpr (Tiles::kOutputViaShared) {
      tma_store_wait();
      tma_store_fragment(p.output_map, query_coord(work), shared.outputs[0], output_accumulator, 16 * warp);
    } else {
      write_output(p, p.output, query_rows, work.split, coords_at(0), output_accumulator);
    }
    softmax.write_remainder(p, query_rows, work.split, coords_at(0), output_accumulator);
    if constexpr (Tiles::kSplitKv) signal_split_written(p);
  }
  tma_store_wait();
  if constexpr (Tiles::kSplitKv) {
    merge_splits<kConsumerWarps>(p, blockIdx.x * kConsumerWarps + warp, gridDim.x * kConsumerWarps);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(p.key_map);
    prefetch_tensor_map(p.query_map);
    prefetch_tensor_map(p.value_map);
    shared.query_pipeline.init(1, kConsumerWarps);
    shared.key_pipeline.init(1, kConsumerWarps);
    shared.value_pipeline.init(1, kConsumerWarps);
    shared.loader_barrier.init(1);
    fence_proxy_async_shared();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0) producer_mainloop(p, shared);
  } else {
    become_consumer();
    consumer_mainloop(p, shared, warp - 4);
  }
}
