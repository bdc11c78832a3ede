// The backward pass on wgmma, for Hopper, where heads are too wide for the registers to hold the gradients of 128 keys.
//
// wgmma has rows only in units of 64, but columns in units of 8. So here the keys are the columns of every result, and
// a block takes as many as its registers can hold. A step is:
//
//   S = Q K^T     dP = dO V^T     dV^T += dO^T P     dQ = dS K     dK^T += Q^T dS
//
// The two warpgroups divide the scores by keys, and exchange P and dS through shared memory. They divide dQ by columns.
// dV^T and dK^T are cut into slabs of 64 rows, which they take alternately, those of dV^T first.
#include "sm90/backward_block.cuh"

static_assert(Tiles::kQueries == 64 && kConsumerGroups == 2);

constexpr int kValueSlabs = Tiles::kValueDim / 64, kSlabs = kValueSlabs + Tiles::kHeadDim / 64;
constexpr int kOwnSlabs = ceil_div(kSlabs, 2), kEarlySlabs = ceil_div(kValueSlabs, 2);  // The early ones may read dO.

// Where a warpgroup's half of dQ is too large for its registers, it is made in slices, each beside some of dK^T.
constexpr int kSlices = Tiles::kQueryGradientSlices, kSliceWidth = Tiles::kHeadDim / 2 / kSlices;
constexpr int kSlabsPerSlice = (kOwnSlabs - kEarlySlabs) / kSlices;
static_assert(kEarlySlabs + kSlices * kSlabsPerSlice == kOwnSlabs);

using QueryTile = SharedTile<Element, 64, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, 64, Tiles::kValueDim>;
using Panel = SharedTile<Element, 64, 64>;  // Of either: the left operand of one slab.
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim, widest_span(kSliceWidth * sizeof(Element))>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using WeightTile = SharedTile<Element, 64, Tiles::kKeys>;

using Scores = Fragment<16, Tiles::kKeys / 2>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;
using Slab = Fragment<16, Tiles::kKeys>;

struct Shared {
  Buffers<KeyTile> keys;
  Buffers<ValueTile> values;
  Buffers<QueryTile, Tiles::kStages> queries;
  Buffers<OutputTile, Tiles::kOutputStages> d_outputs;
  Buffers<WeightTile, 2> scores;  // P, and dS.
  Buffers<QueryGradientTile, kStaged> d_queries;
  Statistics statistics[Tiles::kStages];

  Mbarrier keys_and_values, loader_barrier;          // The producer signals, once; and its own.
  Pipeline<Tiles::kStages> query_pipeline;           // Q and statistics: from the producer to the consumers.
  Pipeline<Tiles::kOutputStages> d_output_pipeline;  // Likewise. dO is free early in a step, so one stage can do.
  Pipeline<1> d_query_pipeline;                      // From the consumers to the dQ writer.
};
static_assert(sizeof(Shared) <= Tiles::kSharedBytes);

DEVICE void produce(const Parameters& p, Shared& shared, unsigned ticket) {
  Block block(p, ticket);
  BlockLoader loader(p, block, shared.loader_barrier);
  Writer<Tiles::kStages> queries(shared.query_pipeline);
  Writer<Tiles::kOutputStages> d_outputs(shared.d_output_pipeline);

  GroupWalk::Step step = block.walk.next();
  if (step) loader.load_keys_and_values(shared.keys[0], shared.values[0], shared.keys_and_values);
  shared.keys_and_values.arrive();

  for (; step; step = block.walk.next()) {
    const Corner corner = block.corner_of(step);
    queries.acquire();
    loader.load_rows(shared.queries[queries.stage()], p.query_map, corner, queries.full());
    shared.statistics[queries.stage()].load(p, corner);
    queries.release();

    d_outputs.acquire();
    loader.load_rows(shared.d_outputs[d_outputs.stage()], p.d_output_map, corner, d_outputs.full());
    d_outputs.release();
  }
}

// Writes a warp's P and dS, eight columns of both at a time.
DEVICE void store_scores(WeightTile weights, const Scores& weight, const Scores& gradient, int row, int column) {
  const WeightTile tile = weights.stage(lane_index() / 16);
  UNROLLED_FOR (int c = 0; c < Scores::kThreadColumns; c += 2) {
    auto pair = [&](const Scores& x, int r) { return pack<Element>(x.at(r, c), x.at(r, c + 1)); };
    store_matrices(tile.address(row + lane_index() % 16, column + Scores::column_step(c)),
                   {pair(weight, 0), pair(weight, 1), pair(gradient, 0), pair(gradient, 1)});
  }
}

// Writes a warp's part of a slab, times `factor`, as 16 columns of dK or dV. Beyond the key length those are zeros.
template <int kWidth, class Tensor>
DEVICE void write_slab(const Parameters& p, const Block& block, const Tensor& gradient, int first_column, float factor,
                       const Slab& slab) {
  // A lane has one column of two keys. It trades with its neighbour, for two columns of one key.
  const bool odd = lane_row() % 2;
  UNROLLED_FOR (int c = 0; c < Slab::kThreadColumns; c += 2) {
    const int key = block.first_key() + lane_column() + odd + Slab::column_step(c);
    auto finished = [&](float x) { return key < block.mask.key_length ? x * factor : 0; };
    UNROLLED_FOR (int r = 0; r < 2; ++r) {
      const float traded = __shfl_xor_sync(kAllLanes, odd ? slab.at(r, c) : slab.at(r, c + 1), 4);
      const int column = first_column + lane_row() - odd + Slab::row_step(r);
      if (key >= p.keys || column >= kWidth) continue;
      write_pair(row_of(gradient, block.work.example, block.work.head, key) + column,
                 finished(odd ? traded : slab.at(r, c)), finished(odd ? slab.at(r, c + 1) : traded));
    }
  }
}

DEVICE void consume(const Parameters& p, Shared& shared, unsigned ticket, unsigned warp) {
  Block block(p, ticket);
  const int example = block.work.example;
  const Score score(p, example);
  Reader<Tiles::kStages> query_stages(shared.query_pipeline);
  Reader<Tiles::kOutputStages> d_output_stages(shared.d_output_pipeline);
  QueryGradientSender d_query_sender(shared.d_query_pipeline, shared.d_queries[0]);

  const int group = warp / 4 % 2, group_key = group * (Tiles::kKeys / 2), warp_row = warp % 4 * 16;
  const KeyTile keys = shared.keys[0];
  const ValueTile values = shared.values[0];
  const WeightTile weights = shared.scores[0], d_scores = shared.scores[1];

  Slab slabs[kOwnSlabs];
  UNROLLED_FOR (Slab& slab : slabs) slab.clear();
  shared.keys_and_values.wait(0);

  while (const GroupWalk::Step step = block.walk.next()) {
    const QueryTile queries = shared.queries[query_stages.stage()];
    const OutputTile d_outputs = shared.d_outputs[d_output_stages.stage()];
    const Statistics& rows = shared.statistics[query_stages.stage()];
    auto statistics = [&](int q) { return rows.of(warp_row + lane_row() + Scores::row_step(q)); };

    Scores weight, gradient;
    auto start_scores = [&](Scores& result, auto by_query, auto by_key) {
      start_product<Result::kAssign>(result, operand<SumOver::kColumns>(by_query),
                                     operand<SumOver::kColumns>(by_key, group_key));
    };
    // With an odd number of slabs, the second warpgroup repeats the last one, and later discards it.
    auto start_slab = [&](int own) {
      const int slab = min(2 * own + group, kSlabs - 1);
      const bool of_values = slab < kValueSlabs;
      const Panel left = of_values ? Panel{d_outputs.base}.stage(slab) : Panel{queries.base}.stage(slab - kValueSlabs);
      start_product<Result::kAdd>(slabs[own], operand<SumOver::kRows>(left),
                                  operand<SumOver::kRows>(of_values ? weights : d_scores));
    };

    // P, while the tensor cores work on dP; and then dS.
    const ScorePlace place(step.head, step.index * 64 + warp_row, block.first_key() + group_key);
    const auto tile = score.start_tile(step, place, block.mask);
    SoftmaxGradient<ScorePlace> softmax(score, tile);
    UNROLLED_FOR (Slab& slab : slabs) pin(slab);  // Or ptxas moves them about, to make room for the scores.
    query_stages.acquire();
    start_scores(weight, queries, keys);
    d_output_stages.acquire();
    start_scores(gradient, d_outputs, values);
    finish_products<1>(weight);
    softmax.recompute_weights(weight, block.mask, statistics, rows.shifted);
    finish_products<0>(gradient, weight);
    softmax.differentiate(weight, gradient, p, example, statistics);

    sync_consumers();  // The other warpgroup has finished with the last step's P and dS.
    store_scores(weights, weight, gradient, warp_row, group_key);
    exchange_scores();

    // dV^T; and then dQ, each slice of which leaves while the tensor cores work on dK^T.
    UNROLLED_FOR (int own = 0; own < kEarlySlabs; ++own) start_slab(own);
    UNROLLED_FOR (int slice = 0; slice < kSlices; ++slice) {
      const int column = (group * kSlices + slice) * kSliceWidth;
      Fragment<16, kSliceWidth> d_queries;
      start_product<Result::kAssign>(d_queries, operand<SumOver::kColumns>(d_scores),
                                     operand<SumOver::kRows>(keys, column));
      UNROLLED_FOR (int i = 0; i < kSlabsPerSlice; ++i) start_slab(kEarlySlabs + slice * kSlabsPerSlice + i);
      if (slice == 0) {
        finish_products<1 + kSlabsPerSlice>();
        d_output_stages.release();
        d_query_sender.acquire();
      }
      finish_products<kSlabsPerSlice>(d_queries);
      d_query_sender.send(p, block, step, warp_row, column, d_queries);
    }
    d_query_sender.release();

    finish_products<0>();
    UNROLLED_FOR (Slab& slab : slabs) pin(slab);
    query_stages.release();
  }

  // The epilogue.
  UNROLLED_FOR (int own = 0; own < kOwnSlabs; ++own) {
    const int slab = 2 * own + group, column = 64 * slab + warp_row;
    if (slab < kValueSlabs) {
      write_slab<Options::kValueDim>(p, block, p.d_value, column, survivor_scale(p), slabs[own]);
    } else {
      write_slab<Options::kHeadDim>(p, block, p.d_key, column - Tiles::kValueDim, score.scale, slabs[own]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned ticket = draw_ticket<Options::kReproducible>(p);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch(p.key_map), prefetch(p.value_map), prefetch(p.query_map), prefetch(p.d_output_map);
    shared.keys_and_values.initialise(1);
    shared.loader_barrier.initialise(1);
    shared.query_pipeline.initialise(1, kConsumerWarps);
    shared.d_output_pipeline.initialise(1, kConsumerWarps);
    initialise_query_gradient(shared.d_query_pipeline);
    fence_for_async_units();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0) produce(p, shared, ticket);
    if (warp == 1 && kHasWriter) write_query_gradients(p, ticket, shared.d_query_pipeline, shared.d_queries[0]);
  } else {
    become_consumer();
    consume(p, shared, ticket, warp - 4);
  }
}
