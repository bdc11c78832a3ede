// The forward pass on wgmma, for Hopper.
//
// The kernel is persistent: a block fetches query tiles from an atomic counter, longest first. The producer loads Q by
// TMA, and K and V as kv_loader.cuh describes. Each consumer warpgroup owns 64 queries. As in FlashAttention-3, softmax
// and GEMMs overlap in two ways:
//
//   - a warpgroup issues the next S = Q K^T together with the previous O += P V, and runs the softmax during P V;
//   - the warpgroups take turns to issue their GEMMs (ping-pong), so one's softmax runs during another's GEMMs.
//
// A wide latent cache (MLA) has output rows that one warpgroup's registers cannot hold, and values that are the first
// columns of the key tile. Two warpgroups then share 64 queries, and each keeps half the output's columns. The first
// computes the weights, and passes them to the second. Neither starts a tile before it has finished the last, because
// shared memory holds only two, and the other must be loading.
#include "attention/softmax.cuh"
#include "attention/split_kv.cuh"
#include "attention/tile_iterator.cuh"
#include "attention/varlen_scheduler.cuh"
#include "sm90/kv_loader.cuh"
#include "sm90/mma.cuh"
#include "sm90/weight_exchange.cuh"

constexpr bool kWideLatent = Tiles::kValueWarps == 2, kVarlenSchedule = Options::Storage::kVarlenSchedule;
static_assert(Tiles::kQueries * Tiles::kValueWarps == 64 * kConsumerWarpgroups);
static_assert(!Options::kOutputRemainder || !(kWideLatent || kVarlenSchedule));

// The rows of a tile that hold queries. The packed heads need not divide a tile.
constexpr int kQueryRows = kPositionsPerTile * Tiles::kPackedHeads;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;

using Scores = Fragment<16, Tiles::kKeys>;
using Output = Fragment<16, Tiles::kValueDim / Tiles::kValueWarps>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

// One tile of queries against one split of the keys. `head` is the first of the packed heads. A negative `split` means
// that no work is left.
struct alignas(16) Work : WorkTile {
  int split;
};

// The producer writes every pipeline, and the consumers read them.
struct SharedStorage {
  StageBuffers<QueryTile> queries;
  StageBuffers<KeyTile, Tiles::kStages> keys;
  StageBuffers<ValueTile, kWideLatent ? 0 : Tiles::kStages> values;
  StageBuffers<OutputTile, Tiles::kOutputViaShared> outputs;
  Work work;  // Guarded by query_pipeline, like the queries.
  Pipeline<1> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline, value_pipeline;
  Mbarrier loader_barrier;
  unsigned work_index;  // Passes from the first producer warp to the others.
  WeightExchange<kWideLatent ? Tiles::kKeys : 0> weights;
};
static_assert(sizeof(SharedStorage) <= Tiles::kSharedBytes);

// All producer warps must call this together.
DEVICE Work fetch_next_work(const Parameters& p, SharedStorage& shared) {
  unsigned index = 0;
  if constexpr (kProducerWarps == 1) {
    if (lane_index() == 0) index = atomicAdd(p.work_counter, 1);
  } else {
    if (thread_index() == 0) shared.work_index = atomicAdd(p.work_counter, 1);
    sync_producers();
    index = shared.work_index;
    sync_producers();
  }
  index = warp_uniform(index);
  if (index >= p.work_tiles) return {{}, -1};
  if constexpr (kVarlenSchedule) {
    const SplitWorkTile work = varlen_work_tile(p, index);
    return {{work.example, work.head * Tiles::kPackedHeads, work.tile}, work ? work.split : -1};
  }
  const unsigned splits = Tiles::kSplitKv ? p.splits : 1;
  WorkTile tile = work_tile_at</*kLastTileFirst=*/Options::kRight>(p, index / splits);
  tile.head *= Tiles::kPackedHeads;
  return {tile, int(index % splits)};
}

DEVICE int splits_of(const Parameters& p, Work work) {
  return kVarlenSchedule ? p.example_splits[work.example] : p.splits;
}

// With split-KV on the varlen schedule, most examples are not split. Their results bypass the merge.
DEVICE bool bypasses_merge(const Parameters& p, Work work) {
  return Tiles::kSplitKv && kVarlenSchedule && splits_of(p, work) == 1;
}

DEVICE TileIterator<Along::kKeys> make_tile_iterator(const Parameters& p, const Mask& mask, Work work) {
  TileIterator<Along::kKeys> iterator(mask, work.tile);
  if constexpr (Tiles::kSplitKv) iterator.restrict_to_split(work.split, splits_of(p, work));
  return iterator;
}

// The tile's coordinates in Q's tensor map. With pack-GQA, that map's head and row axes are swapped.
DEVICE TileCoord query_coord(const Parameters& p, Work work) {
  const QueryRows rows = QueryRows::for_example(p, work.example);
  const int query = rows.first + query_tile_range(work.tile).begin;
  return Tiles::kPackedHeads == 1 ? TileCoord{rows.example, work.head, query}
                                  : TileCoord{rows.example, query, work.head};
}

// Loads tiles in the order of their use: K runs one tile ahead of V, and a work tile's first K is requested before the
// previous work tile is done. Each of K and V is finished while the other's next tile is in flight.
DEVICE void producer_mainloop(const Parameters& p, SharedStorage& shared, bool loads_queries) {
  PipelineWriter<1> queries(shared.query_pipeline);
  // Only V needs zeros in place of invalid keys. Whatever Q and K hold there reaches only scores that are discarded.
  auto keys = make_kv_loader<Keys, KeyTile, /*kZeroPadded=*/kWideLatent>(shared.key_pipeline, shared.loader_barrier);
  auto values = make_kv_loader<Values, ValueTile, /*kZeroPadded=*/true>(shared.value_pipeline, shared.loader_barrier);
  if constexpr (kQueryRows < Tiles::kQueries) {
    if (loads_queries) clear_rows(shared.queries[0], {kQueryRows, Tiles::kQueries});
  }

  for (Work work = fetch_next_work(p, shared); work.split >= 0; work = fetch_next_work(p, shared)) {
    const Mask mask(p, work.example);
    const KvHead head{work.example, int(unsigned(work.head) / p.group_size), layer_of(p, work.example),
                      valid_keys_of(mask)};

    auto iterator = make_tile_iterator(p, mask, work);
    TileInfo tile_info = iterator.next(work.head);
    if (tile_info) keys.start(p, shared.keys, head, tile_info.index);
    keys.finish(shared.keys, /*has_later_load=*/false);

    if (loads_queries) {
      queries.acquire();
      if (elect_one()) shared.work = work;
      if (tile_info) {
        TmaLoader::load<Tiles::kQueries - kQueryRows>(shared.queries[0], p.query_map, query_coord(p, work),
                                                      queries.full());
      }
      queries.release();
    }

    while (tile_info) {
      const TileInfo next = iterator.next(work.head);
      if (next) keys.start(p, shared.keys, head, next.index);
      if constexpr (!kWideLatent) {
        values.finish(shared.values, /*has_later_load=*/bool(next));
        values.start(p, shared.values, head, tile_info.index);
      }
      keys.finish(shared.keys, /*has_later_load=*/!kWideLatent);
      tile_info = next;
    }
    if constexpr (!kWideLatent) values.finish(shared.values, /*has_later_load=*/false);
  }

  if (!loads_queries) return;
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

DEVICE ScoreCoords score_coords(Work work, int warp, int key) {
  return ScoreCoords(work.head, work.tile * kQueryRows + 16 * warp, key);
}

// Stores a warp's part of the output from its registers.
DEVICE void store_output(const Parameters& p, Work work, QueryRows query_rows, int warp, const Output& output,
                         int first_column) {
  if (bypasses_merge(p, work)) {
    write_output(p, p.merged_output, query_rows, 0, score_coords(work, warp, 0), output, first_column);
  } else {
    write_output(p, p.output, query_rows, work.split, score_coords(work, warp, 0), output, first_column);
  }
}

DEVICE void consumer_mainloop(const Parameters& p, SharedStorage& shared, int warp) {
  PipelineReader<1> queries(shared.query_pipeline);
  PipelineReader<Tiles::kStages> keys(shared.key_pipeline), values(shared.value_pipeline);
  const PingPong ping_pong(warp / 4);
  WeightSender sender(shared.weights);

  while (true) {
    queries.acquire();
    const Work work = shared.work;
    if (work.split < 0) break;

    const Mask mask(p, work.example);
    const ScoreTransform transform(p, work.example);
    auto iterator = make_tile_iterator(p, mask, work);
    auto coords_at = [&](int key) { return score_coords(work, warp, key); };

    OnlineSoftmax<ScoreCoords> softmax(transform);
    Scores scores;
    Output output_accumulator;
    output_accumulator.clear();

    auto start_scores = [&] {
      gemm_async<Accumulate::kNo>(scores, shared_operand<Major::kK>(shared.queries[0], warp / 4 * 64),
                                  shared_operand<Major::kK>(shared.keys[keys.stage()]));
    };
    // Waits for S, but not for a P V that was issued after it, and turns S into weights.
    auto softmax_step = [&](TileInfo tile_info, auto output_in_flight) {
      const auto tile = transform.start_tile(tile_info, coords_at(tile_info.index * Tiles::kKeys), mask);
      gemm_wait<output_in_flight.value>(scores);
      if constexpr (!kWideLatent) keys.release();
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

    if constexpr (kWideLatent) {
      while (const TileInfo tile_info = acquire_next_keys()) {
        start_scores();
        softmax_step(tile_info, BoolConstant<false>{});
        const RegisterOperand weights = round_weights();
        RowFactors corrections = unit_row_factors();
        softmax.rescale_output(corrections);
        sender.send(corrections, weights);

        softmax.rescale_output(output_accumulator);
        gemm_async<Accumulate::kYes>(output_accumulator, weights,
                                     shared_operand<Major::kMN>(shared.keys[keys.stage()]));
        gemm_wait<0>(output_accumulator);
        keys.release();
      }
      queries.release();
    } else if (TileInfo tile_info = acquire_next_keys()) {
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
    const QueryRows query_rows = QueryRows::for_tile(p, work.example, work.tile);
    if constexpr (kWideLatent) {
      RowFactors normalisers = unit_row_factors();
      softmax.finalize(p, work.example, work.split, mask, coords_at(0), normalisers, query_rows,
                       /*writes_statistics=*/false);
      sender.send(normalisers);
    }
    softmax.finalize(p, work.example, work.split, mask, coords_at(0), output_accumulator, query_rows,
                     /*writes_statistics=*/true, /*is_final=*/bypasses_merge(p, work));
    if constexpr (Tiles::kOutputViaShared) {
      tma_store_wait();
      tma_store_fragment(p.output_map, query_coord(p, work), shared.outputs[0], output_accumulator, 16 * warp);
    } else {
      store_output(p, work, query_rows, warp, output_accumulator, 0);
    }
    softmax.write_remainder(p, query_rows, work.split, coords_at(0), output_accumulator);
    if constexpr (Tiles::kSplitKv) signal_split_written(p);
  }
  tma_store_wait();
}

// The second warpgroup of a wide latent cache. It computes the right half of the output from the first one's weights.
DEVICE void right_half_mainloop(const Parameters& p, SharedStorage& shared, int warp) {
  constexpr int kFirstColumn = Tiles::kValueDim / 2;
  PipelineReader<1> queries(shared.query_pipeline);
  PipelineReader<Tiles::kStages> keys(shared.key_pipeline);
  WeightReceiver receiver(shared.weights);

  while (true) {
    queries.acquire();
    const Work work = shared.work;
    if (work.split < 0) break;
    queries.release();

    Output output_accumulator;
    output_accumulator.clear();
    for (auto iterator = make_tile_iterator(p, Mask(p, work.example), work); iterator.next(work.head);) {
      keys.acquire();
      RegisterOperand<Tiles::kKeys> weights;
      const RowFactors corrections = receiver.receive(weights);
      Output::for_each([&](int r, int c) { output_accumulator.at(r, c) *= corrections.at(r, 0); });
      gemm_async<Accumulate::kYes>(output_accumulator, weights,
                                   shared_operand<Major::kMN>(shared.keys[keys.stage()], kFirstColumn));
      gemm_wait<0>(output_accumulator);
      keys.release();
    }

    // A row without keys has the normaliser 0, and must be 0 even if a value was NaN.
    const RowFactors normalisers = receiver.receive();
    Output::for_each([&](int r, int c) {
      float& x = output_accumulator.at(r, c);
      x = normalisers.at(r, 0) == 0 ? 0 : x * normalisers.at(r, 0);
    });
    store_output(p, work, QueryRows::for_tile(p, work.example, work.tile), warp, output_accumulator, kFirstColumn);
    if constexpr (Tiles::kSplitKv) signal_split_written(p);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch_kv_map<Keys>(p);
    prefetch_tensor_map(p.query_map);
    prefetch_kv_map<Values>(p);
    shared.query_pipeline.init(1, kConsumerWarps);
    shared.key_pipeline.init(kProducerWarps, kConsumerWarps);
    shared.value_pipeline.init(kProducerWarps, kConsumerWarps);
    shared.loader_barrier.init(1);
    if constexpr (kWideLatent) shared.weights.init();
    fence_proxy_async_shared();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0 || kProducerWarps == 4) producer_mainloop(p, shared, /*loads_queries=*/warp == 0);
  } else {
    become_consumer();
    if (kWideLatent && warp >= 8) {
      right_half_mainloop(p, shared, warp - 8);
    } else {
      consumer_mainloop(p, shared, warp - 4);
    }
    if constexpr (Tiles::kSplitKv) {
      const unsigned merging_warp = blockIdx.x * kConsumerWarps + (warp - 4), warps = gridDim.x * kConsumerWarps;
      if constexpr (kVarlenSchedule) merge_split_examples<kConsumerWarps>(p, merging_warp, warps);
      if constexpr (!kVarlenSchedule) merge_splits<kConsumerWarps>(p, merging_warp, warps);
    }
  }
}
