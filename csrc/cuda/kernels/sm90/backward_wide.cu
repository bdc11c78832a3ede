// The backward pass on wgmma, for Hopper, for head dims at which the registers cannot hold dK and dV of 128 keys.
//
// wgmma has rows only in units of 64, but columns in units of 8. So here the keys are the columns of every result, and
// a block takes as many keys as its registers allow. Each step is:
//
//   S = Q K^T     dP = dO V^T     dV^T += dO^T P     dQ = dS K     dK^T += Q^T dS
//
// The two warpgroups divide the scores by keys, and exchange P and dS through shared memory. They divide dQ by columns.
// dV^T and dK^T are cut into slabs of 64 rows, numbered from dV^T on, and the warpgroups take alternate slabs.
#include "sm90/backward_common.cuh"

static_assert(Tiles::kQueries == 64 && kConsumerWarpgroups == 2);

constexpr int kValueSlabs = Tiles::kValueDim / 64, kSlabs = kValueSlabs + Tiles::kHeadDim / 64;
// A warpgroup's first kEarlySlabs slabs include all its slabs of dV^T, which are the ones that read dO.
constexpr int kSlabsPerWarpgroup = ceil_div(kSlabs, 2), kEarlySlabs = ceil_div(kValueSlabs, 2);

// If a warpgroup's half of dQ does not fit its registers, it is computed in slices, interleaved with the slabs of dK^T.
constexpr int kSlices = Tiles::kQueryGradientSlices, kSliceWidth = Tiles::kHeadDim / 2 / kSlices;
constexpr int kSlabsPerSlice = (kSlabsPerWarpgroup - kEarlySlabs) / kSlices;
static_assert(kEarlySlabs + kSlices * kSlabsPerSlice == kSlabsPerWarpgroup);

using QueryTile = SharedTile<Element, 64, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, 64, Tiles::kValueDim>;
using Panel = SharedTile<Element, 64, 64>;  // 64 columns of Q or dO: one slab's A operand.
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim, widest_swizzle(kSliceWidth * sizeof(Element))>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using WeightTile = SharedTile<Element, 64, Tiles::kKeys>;

using Scores = Fragment<16, Tiles::kKeys / 2>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;
using Slab = Fragment<16, Tiles::kKeys>;

struct SharedStorage {
  StageBuffers<KeyTile> keys;
  StageBuffers<ValueTile> values;
  StageBuffers<QueryTile, Tiles::kStages> queries;
  StageBuffers<OutputTile, Tiles::kOutputStages> d_outputs;
  StageBuffers<WeightTile, 2> scores;  // P, and dS.
  StageBuffers<QueryGradientTile, kViaSharedMemory> d_queries;
  SharedStatistics statistics[Tiles::kStages];

  // The producer signals the first once, when K and V have been requested. The second is private to its TmaLoader.
  Mbarrier keys_and_values, loader_barrier;
  Pipeline<Tiles::kStages> query_pipeline;  // Q and statistics: from the producer to the consumers.
  // dO: from the producer to the consumers. It is released early in a step, so one stage can be enough.
  Pipeline<Tiles::kOutputStages> d_output_pipeline;
  Pipeline<1> d_query_pipeline;  // From the consumers to the dQ writer.
};
static_assert(sizeof(SharedStorage) <= Tiles::kSharedBytes);

DEVICE void producer_mainloop(const Parameters& p, SharedStorage& shared, unsigned block_id) {
  BlockInfo block(p, block_id);
  BackwardLoader loader(p, block, shared.loader_barrier);
  PipelineWriter<Tiles::kStages> queries(shared.query_pipeline);
  PipelineWriter<Tiles::kOutputStages> d_outputs(shared.d_output_pipeline);

  GroupTileIterator::Step step = block.iterator.next();
  if (step) loader.load_keys_and_values(shared.keys[0], shared.values[0], shared.keys_and_values);
  shared.keys_and_values.arrive();

  for (; step; step = block.iterator.next()) {
    const TileCoord coord = block.tile_coord(step);
    queries.acquire();
    loader.load_query_rows(shared.queries[queries.stage()], p.query_map, coord, queries.full());
    shared.statistics[queries.stage()].load(p, coord);
    queries.release();

    d_outputs.acquire();
    loader.load_query_rows(shared.d_outputs[d_outputs.stage()], p.d_output_map, coord, d_outputs.full());
    d_outputs.release();
  }
}

// Stores a warp's P and dS to shared memory. Each stmatrix writes eight columns of both.
DEVICE void store_scores(WeightTile weights, const Scores& weight, const Scores& gradient, int row, int column) {
  const WeightTile tile = weights.stage(lane_index() / 16);
  UNROLLED_FOR (int c = 0; c < Scores::kThreadColumns; c += 2) {
    auto pair = [&](const Scores& x, int r) { return pack_pair<Element>(x.at(r, c), x.at(r, c + 1)); };
    stmatrix(tile.address(row + lane_index() % 16, column + Scores::column_offset(c)),
             {pair(weight, 0), pair(weight, 1), pair(gradient, 0), pair(gradient, 1)});
  }
}

// Multiplies a warp's part of a slab by `factor`, and stores it as 16 columns of dK or dV. Keys beyond the key length
// get zeros.
template <int kWidth, class Tensor>
DEVICE void write_slab(const Parameters& p, const BlockInfo& block, const Tensor& gradient, int first_column,
                       float factor, const Slab& slab) {
  // A lane holds one column of two keys. It swaps with the lane that holds the next column, to get two columns of one
  // key.
  const bool odd = lane_row() % 2;
  UNROLLED_FOR (int c = 0; c < Slab::kThreadColumns; c += 2) {
    const int key = block.first_key() + lane_column() + odd + Slab::column_offset(c);
    auto scale_and_mask = [&](float x) { return key < block.mask.key_length ? x * factor : 0; };
    UNROLLED_FOR (int r = 0; r < 2; ++r) {
      const float from_neighbour = __shfl_xor_sync(kFullWarpMask, odd ? slab.at(r, c) : slab.at(r, c + 1), 4);
      const int column = first_column + lane_row() - odd + Slab::row_offset(r);
      if (key >= p.keys || column >= kWidth) continue;
      store_global_pair(row_pointer(gradient, block.work.example, block.work.head, key) + column,
                        scale_and_mask(odd ? from_neighbour : slab.at(r, c)),
                        scale_and_mask(odd ? slab.at(r, c + 1) : from_neighbour));
    }
  }
}

DEVICE void consumer_mainloop(const Parameters& p, SharedStorage& shared, unsigned block_id, unsigned warp) {
  BlockInfo block(p, block_id);
  const int example = block.work.example;
  const ScoreTransform transform(p, example);
  PipelineReader<Tiles::kStages> query_stages(shared.query_pipeline);
  PipelineReader<Tiles::kOutputStages> d_output_stages(shared.d_output_pipeline);
  QueryGradientStore d_query_store(shared.d_query_pipeline, shared.d_queries[0]);

  const int warpgroup = warp / 4 % 2, warpgroup_key = warpgroup * (Tiles::kKeys / 2), warp_row = warp % 4 * 16;
  const KeyTile keys = shared.keys[0];
  const ValueTile values = shared.values[0];
  const WeightTile weights = shared.scores[0], d_scores = shared.scores[1];

  Slab slabs[kSlabsPerWarpgroup];
  UNROLLED_FOR (Slab& slab : slabs) slab.clear();
  shared.keys_and_values.wait(0);

  while (const GroupTileIterator::Step step = block.iterator.next()) {
    const QueryTile queries = shared.queries[query_stages.stage()];
    const OutputTile d_outputs = shared.d_outputs[d_output_stages.stage()];
    const SharedStatistics& rows = shared.statistics[query_stages.stage()];
    auto statistics = [&](int q) { return rows.row(warp_row + lane_row() + Scores::row_offset(q)); };

    Scores weight, gradient;
    auto start_scores = [&](Scores& result, auto query_rows, auto key_rows) {
      gemm_async<Accumulate::kNo>(result, shared_operand<Major::kK>(query_rows),
                                  shared_operand<Major::kK>(key_rows, warpgroup_key));
    };
    // With an odd number of slabs, the second warpgroup repeats the last one, and later discards it.
    auto start_slab = [&](int local_slab) {
      const int slab = min(2 * local_slab + warpgroup, kSlabs - 1);
      const bool is_value_slab = slab < kValueSlabs;
      const Panel a = is_value_slab ? Panel{d_outputs.base}.stage(slab) : Panel{queries.base}.stage(slab - kValueSlabs);
      gemm_async<Accumulate::kYes>(slabs[local_slab], shared_operand<Major::kMN>(a),
                                   shared_operand<Major::kMN>(is_value_slab ? weights : d_scores));
    };

    // Computes P while the tensor cores compute dP, and then dS.
    const ScoreCoords coords(step.head, step.index * 64 + warp_row, block.first_key() + warpgroup_key);
    const auto tile = transform.start_tile(step, coords, block.mask);
    SoftmaxGradient<ScoreCoords> softmax(transform, tile);
    // Without this fence, ptxas moves the slabs between registers to make room for the scores.
    UNROLLED_FOR (Slab& slab : slabs) fence_operand(slab);
    query_stages.acquire();
    start_scores(weight, queries, keys);
    d_output_stages.acquire();
    start_scores(gradient, d_outputs, values);
    gemm_wait<1>(weight);
    softmax.recompute_weights(weight, block.mask, statistics, rows.has_shift);
    gemm_wait<0>(gradient, weight);
    softmax.differentiate(weight, gradient, p, example, statistics);

    sync_consumers();  // The other warpgroup has finished reading the previous step's P and dS.
    store_scores(weights, weight, gradient, warp_row, warpgroup_key);
    publish_scores();

    // Computes dV^T, and then dQ. Each slice of dQ is stored while the tensor cores compute dK^T.
    UNROLLED_FOR (int local_slab = 0; local_slab < kEarlySlabs; ++local_slab) start_slab(local_slab);
    UNROLLED_FOR (int slice = 0; slice < kSlices; ++slice) {
      const int column = (warpgroup * kSlices + slice) * kSliceWidth;
      Fragment<16, kSliceWidth> d_queries;
      gemm_async<Accumulate::kNo>(d_queries, shared_operand<Major::kK>(d_scores),
                                  shared_operand<Major::kMN>(keys, column));
      UNROLLED_FOR (int i = 0; i < kSlabsPerSlice; ++i) start_slab(kEarlySlabs + slice * kSlabsPerSlice + i);
      if (slice == 0) {
        gemm_wait<1 + kSlabsPerSlice>();
        d_output_stages.release();
        d_query_store.acquire();
      }
      gemm_wait<kSlabsPerSlice>(d_queries);
      d_query_store.store(p, block, step, warp_row, column, d_queries);
    }
    d_query_store.release();

    gemm_wait<0>();
    UNROLLED_FOR (Slab& slab : slabs) fence_operand(slab);
    query_stages.release();
  }

  // The epilogue.
  UNROLLED_FOR (int local_slab = 0; local_slab < kSlabsPerWarpgroup; ++local_slab) {
    const int slab = 2 * local_slab + warpgroup, column = 64 * slab + warp_row;
    if (slab < kValueSlabs) {
      write_slab<Options::kValueDim>(p, block, p.d_value, column, dropout_scale(p), slabs[local_slab]);
    } else {
      write_slab<Options::kHeadDim>(p, block, p.d_key, column - Tiles::kValueDim, transform.scale, slabs[local_slab]);
    }
  }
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
    shared.query_pipeline.init(1, kConsumerWarps);
    shared.d_output_pipeline.init(1, kConsumerWarps);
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
