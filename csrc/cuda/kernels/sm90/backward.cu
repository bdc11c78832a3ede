// The backward pass on wgmma, for Hopper, for head dims at which a warpgroup's registers hold dK and dV of 64 keys.
//
// A block keeps one tile of K and V in shared memory, and dK and dV in registers. It iterates over the query tiles of
// every head that reads those keys. The scores are transposed, so that P^T and dS^T are A operands in registers. Each
// step is:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dQ = dS K     dK += dS^T Q
//
// With Tiles::kSerialScores, the registers cannot hold S and dP at once. P is then rounded to 16 bits before dP starts,
// and the dK GEMM reads dS from shared memory.
#include "sm90/backward_common.cuh"

static_assert(Tiles::kKeys == 64 * kConsumerWarpgroups);
static_assert(!Tiles::kSerialScores || !Options::kDropout, "With serial scores, dV starts before dropout.");

// Warpgroups divide dQ by rows, 64 each. If there are more warpgroups than that takes, they also divide its columns, in
// whole panels of K's tile.
constexpr int kRowWarpgroups = Tiles::kQueries / 64;
constexpr int kQueryWidth = Tiles::kHeadDim * kRowWarpgroups / kConsumerWarpgroups;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim, widest_swizzle(kQueryWidth * sizeof(Element))>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using WeightTile = SharedTile<Element, Tiles::kKeys, Tiles::kQueries>;

using Scores = Fragment<16, Tiles::kQueries>;
using ScoreCoords = ThreadCoords<RowAxis::kKeys, Scores>;

struct SharedStorage {
  StageBuffers<KeyTile> keys;
  StageBuffers<ValueTile> values;
  StageBuffers<QueryTile, Tiles::kStages> queries;
  StageBuffers<OutputTile, Tiles::kStages> d_outputs;
  StageBuffers<WeightTile, Tiles::kScoreStages> d_scores;
  StageBuffers<QueryGradientTile, kViaSharedMemory> d_queries;
  SharedStatistics statistics[Tiles::kStages];

  // The producer signals the first once, when K and V have been requested. The second is private to its TmaLoader.
  Mbarrier keys_and_values, loader_barrier;
  Pipeline<Tiles::kStages> row_pipeline;  // Q, dO and statistics: from the producer to the consumers.
  Pipeline<1> d_query_pipeline;           // From the consumers to the dQ writer.
};
static_assert(sizeof(SharedStorage) <= Tiles::kSharedBytes);

DEVICE void producer_mainloop(const Parameters& p, SharedStorage& shared, unsigned block_id) {
  BlockInfo block(p, block_id);
  BackwardLoader loader(p, block, shared.loader_barrier);
  PipelineWriter<Tiles::kStages> rows(shared.row_pipeline);

  GroupTileIterator::Step step = block.iterator.next();
  if (step) loader.load_keys_and_values(shared.keys[0], shared.values[0], shared.keys_and_values);
  shared.keys_and_values.arrive();

  for (; step; step = block.iterator.next()) {
    const TileCoord coord = block.tile_coord(step);
    rows.acquire();
    loader.load_query_rows(shared.queries[rows.stage()], p.query_map, coord, rows.full());
    loader.load_query_rows(shared.d_outputs[rows.stage()], p.d_output_map, coord, rows.full());
    shared.statistics[rows.stage()].load(p, coord);
    rows.release();
  }
}

// Stores the warp's rows of dK or dV by TMA, staged in a tile at `address`. Returns the end of that tile. The first
// argument only gives the element type.
template <class T, int kColumns>
DEVICE unsigned tma_store_gradient(T*, const TensorMap& map, TileCoord coord, unsigned address, int first_row,
                                   const Fragment<16, kColumns>& gradient) {
  const SharedTile<T, Tiles::kKeys, kColumns> tile{address};
  tma_store_fragment(map, coord, tile, gradient, first_row);
  return tile.end();
}

DEVICE void consumer_mainloop(const Parameters& p, SharedStorage& shared, unsigned block_id, unsigned warp) {
  BlockInfo block(p, block_id);
  const Mask& mask = block.mask;
  const int example = block.work.example;
  const ScoreTransform transform(p, example);
  PipelineReader<Tiles::kStages> rows(shared.row_pipeline);
  QueryGradientStore d_query_store(shared.d_query_pipeline, shared.d_queries[0]);

  const int warpgroup_key = warp / 4 * 64, warp_key = 16 * warp;
  const int warpgroup_query = warp / 4 % kRowWarpgroups * 64;
  const int warpgroup_column = warp / 4 / kRowWarpgroups % kConsumerWarpgroups * kQueryWidth;
  const KeyTile keys = shared.keys[0];
  const ValueTile values = shared.values[0];

  Fragment<16, Tiles::kHeadDim> d_keys;
  Fragment<16, Tiles::kValueDim> d_values;
  d_keys.clear();
  d_values.clear();
  shared.keys_and_values.wait(0);

  for (int score_stage = 0; const GroupTileIterator::Step step = block.iterator.next();
       score_stage ^= Tiles::kScoreStages - 1) {
    const QueryTile queries = shared.queries[rows.stage()];
    const OutputTile d_outputs = shared.d_outputs[rows.stage()];
    const WeightTile d_scores = shared.d_scores[score_stage];
    auto statistics = [&](int q) {
      return shared.statistics[rows.stage()].row_from_pair(lane_column() + Scores::column_offset(q - q % 2), q % 2);
    };

    Scores weight, gradient;
    Fragment<16, kQueryWidth> d_queries;
    auto start_scores = [&](Scores& result, auto key_rows, auto query_rows) {
      gemm_async<Accumulate::kNo>(result, shared_operand<Major::kK>(key_rows, warpgroup_key),
                                  shared_operand<Major::kK>(query_rows));
    };
    auto start_d_values = [&](auto a) {
      gemm_async<Accumulate::kYes>(d_values, a, shared_operand<Major::kMN>(d_outputs));
    };
    auto start_d_queries_and_keys = [&](auto a) {
      gemm_async<Accumulate::kNo>(d_queries, shared_operand<Major::kMN>(d_scores, warpgroup_query),
                                  shared_operand<Major::kMN>(keys, warpgroup_column));
      gemm_async<Accumulate::kYes>(d_keys, a, shared_operand<Major::kMN>(queries));
    };

    // Computes P while the tensor cores compute dP.
    const ScoreCoords coords(step.head, step.index * Tiles::kQueries, block.first_key() + warp_key);
    const auto tile = transform.start_tile(step, coords, mask);
    SoftmaxGradient<ScoreCoords> softmax(transform, tile);
    rows.acquire();
    start_scores(weight, keys, queries);
    if constexpr (!Tiles::kSerialScores) start_scores(gradient, values, d_outputs);
    gemm_wait<Tiles::kSerialScores ? 0 : 1>(weight);
    softmax.recompute_weights(weight, mask, statistics, shared.statistics[rows.stage()].has_shift);

    // Computes dS.
    if constexpr (Tiles::kSerialScores) {
      RegisterOperand rounded(weight);
      fence_operand(rounded);
      start_scores(gradient, values, d_outputs);
      start_d_values(rounded);
      gemm_wait<1>(gradient, rounded);
      weight = rounded.to_fragment();
    } else {
      gemm_wait<0>(gradient, weight);
    }
    softmax.differentiate(weight, gradient, p, example, statistics);

    // dQ needs every warpgroup's dS, so dS goes through shared memory. With two stages, the previous step's barrier has
    // already freed this one.
    if constexpr (Tiles::kScoreStages == 1) sync_consumers();
    store_fragment(d_scores, gradient, warp_key);
    if constexpr (Tiles::kSerialScores) {
      publish_scores();
      gemm_wait<0>(d_values);  // Frees the registers of P for dQ.
      start_d_queries_and_keys(shared_operand<Major::kK>(d_scores, warpgroup_key));
    } else {
      RegisterOperand rounded(gradient);
      fence_operand(rounded);
      start_d_values(RegisterOperand(weight));
      publish_scores();
      start_d_queries_and_keys(rounded);
    }

    // Stores dQ while the tensor cores compute dK.
    d_query_store.acquire();
    gemm_wait<1>(d_values, d_queries);
    d_query_store.store(p, block, step, warpgroup_query + warp % 4 * 16, warpgroup_column, d_queries);
    d_query_store.release();

    gemm_wait<0>(d_keys);
    rows.release();
  }

  // The epilogue: dK and dV are staged in the input tiles, which the main loop no longer needs.
  scale_and_mask_key_gradient(d_keys, transform.scale, mask, block.first_key() + warp_key);
  scale_and_mask_key_gradient(d_values, dropout_scale(p), mask, block.first_key() + warp_key);
  static_assert(Tiles::kStages * Tiles::kQueries >= Tiles::kKeys, "Float32 dK and dV must fit the input tiles.");
  sync_consumers();
  const TileCoord coord = {example, block.work.head, block.first_key()};
  const unsigned d_value_address = tma_store_gradient(p.d_key.data, p.d_key_map, coord, keys.base, warp_key, d_keys);
  tma_store_gradient(p.d_value.data, p.d_value_map, coord, d_value_address, warp_key, d_values);
  tma_store_wait();
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned block_id = logical_block_id<Options::kReproducible>(p);
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(p.key_map);
    prefetch_tensor_map(p.value_map);
    prefetch_tensor_map(p.query_map);
    prefetch_tensor_map(p.d_output_map);
    shared.keys_and_values.init(1);
    shared.loader_barrier.init(1);
    shared.row_pipeline.init(1, kConsumerWarps);
    init_query_gradient_pipeline(shared.d_query_pipeline);
    fence_proxy_async_shared();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0) producer_mainloop(p, shared, block_id);
    if (warp == 1 && kHasWriterWarp) write_query_gradients(p, block_id, shared.d_query_pipeline, shared.d_queries[0]);
  } else {
    become_consumer();
    consumer_mainloop(p, shared, block_id, warp - 4);
  }
}
