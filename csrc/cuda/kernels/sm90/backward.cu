// The backward pass on wgmma, for Hopper, where a warpgroup has the registers for the dK and dV of 64 keys.
//
// A block keeps a tile of K and V, and their gradients in registers, and walks along the queries of every head that
// reads them. The scores are transposed, so that the weights and their gradient come out as left operands. A step is:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dQ = dS K     dK += dS^T Q
//
// With Tiles::kSerialScores there is no room for S beside dP. P is then rounded before dP starts, and dK takes dS from
// shared memory.
#include "sm90/backward_block.cuh"

static_assert(Tiles::kKeys == 64 * kConsumerGroups);
static_assert(!Tiles::kSerialScores || !Options::kDropout, "There dV starts before the weights are dropped.");

// The warpgroups divide dQ by rows, 64 each, and if those run out by columns: a whole number of K's panels.
constexpr int kGroupsDown = Tiles::kQueries / 64, kQueryWidth = Tiles::kHeadDim * kGroupsDown / kConsumerGroups;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim, widest_span(kQueryWidth * sizeof(Element))>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using WeightTile = SharedTile<Element, Tiles::kKeys, Tiles::kQueries>;

using Scores = Fragment<16, Tiles::kQueries>;
using ScorePlace = Place<RowsAre::kKeys, Scores>;

struct Shared {
  Buffers<KeyTile> keys;
  Buffers<ValueTile> values;
  Buffers<QueryTile, Tiles::kStages> queries;
  Buffers<OutputTile, Tiles::kStages> d_outputs;
  Buffers<WeightTile, Tiles::kScoreStages> d_scores;
  Buffers<QueryGradientTile, kStaged> d_queries;
  Statistics statistics[Tiles::kStages];

  Mbarrier keys_and_values, loader_barrier;  // The producer signals, once; and its own.
  Pipeline<Tiles::kStages> row_pipeline;     // Q, dO and statistics: from the producer to the consumers.
  Pipeline<1> d_query_pipeline;              // From the consumers to the dQ writer.
};
static_assert(sizeof(Shared) <= Tiles::kSharedBytes);

DEVICE void produce(const Parameters& p, Shared& shared, unsigned ticket) {
  Block block(p, ticket);
  BlockLoader loader(p, block, shared.loader_barrier);
  Writer<Tiles::kStages> rows(shared.row_pipeline);

  GroupWalk::Step step = block.walk.next();
  if (step) loader.load_keys_and_values(shared.keys[0], shared.values[0], shared.keys_and_values);
  shared.keys_and_values.arrive();

  for (; step; step = block.walk.next()) {
    const Corner corner = block.corner_of(step);
    rows.acquire();
    loader.load_rows(shared.queries[rows.stage()], p.query_map, corner, rows.full());
    loader.load_rows(shared.d_outputs[rows.stage()], p.d_output_map, corner, rows.full());
    shared.statistics[rows.stage()].load(p, corner);
    rows.release();
  }
}

// Sends the warp's rows of dK or dV out through the shared memory at `address`, and returns where that ends.
template <class T, int kColumns>
DEVICE unsigned send_rows(T*, const TensorMap& map, Corner corner, unsigned address, int first_row,
                          const Fragment<16, kColumns>& gradient) {
  const SharedTile<T, Tiles::kKeys, kColumns> tile{address};
  send_fragment(map, corner, tile, gradient, first_row);
  return tile.end();
}

DEVICE void consume(const Parameters& p, Shared& shared, unsigned ticket, unsigned warp) {
  Block block(p, ticket);
  const Mask& mask = block.mask;
  const int example = block.work.example;
  const Score score(p, example);
  Reader<Tiles::kStages> rows(shared.row_pipeline);
  QueryGradientSender d_query_sender(shared.d_query_pipeline, shared.d_queries[0]);

  const int group_key = warp / 4 * 64, warp_key = 16 * warp;
  const int group_query = warp / 4 % kGroupsDown * 64,
            group_column = warp / 4 / kGroupsDown % kConsumerGroups * kQueryWidth;
  const KeyTile keys = shared.keys[0];
  const ValueTile values = shared.values[0];

  Fragment<16, Tiles::kHeadDim> d_keys;
  Fragment<16, Tiles::kValueDim> d_values;
  d_keys.clear();
  d_values.clear();
  shared.keys_and_values.wait(0);

  for (int score_stage = 0; const GroupWalk::Step step = block.walk.next(); score_stage ^= Tiles::kScoreStages - 1) {
    const QueryTile queries = shared.queries[rows.stage()];
    const OutputTile d_outputs = shared.d_outputs[rows.stage()];
    const WeightTile d_scores = shared.d_scores[score_stage];
    auto statistics = [&](int q) {
      return shared.statistics[rows.stage()].of_pair(lane_column() + Scores::column_step(q - q % 2), q % 2);
    };

    Scores weight, gradient;
    Fragment<16, kQueryWidth> d_queries;
    auto start_scores = [&](Scores& result, auto by_key, auto by_query) {
      start_product<Result::kAssign>(result, operand<SumOver::kColumns>(by_key, group_key),
                                     operand<SumOver::kColumns>(by_query));
    };
    auto start_d_values = [&](auto left) {
      start_product<Result::kAdd>(d_values, left, operand<SumOver::kRows>(d_outputs));
    };
    auto start_d_queries_and_keys = [&](auto left) {
      start_product<Result::kAssign>(d_queries, operand<SumOver::kRows>(d_scores, group_query),
                                     operand<SumOver::kRows>(keys, group_column));
      start_product<Result::kAdd>(d_keys, left, operand<SumOver::kRows>(queries));
    };

    // P, while the tensor cores work on dP.
    const ScorePlace place(step.head, step.index * Tiles::kQueries, block.first_key() + warp_key);
    const auto tile = score.start_tile(step, place, mask);
    SoftmaxGradient<ScorePlace> softmax(score, tile);
    rows.acquire();
    start_scores(weight, keys, queries);
    if constexpr (!Tiles::kSerialScores) start_scores(gradient, values, d_outputs);
    finish_products<Tiles::kSerialScores ? 0 : 1>(weight);
    softmax.recompute_weights(weight, mask, statistics, shared.statistics[rows.stage()].shifted);

    // dS.
    if constexpr (Tiles::kSerialScores) {
      RegisterOperand rounded(weight);
      pin(rounded);
      start_scores(gradient, values, d_outputs);
      start_d_values(rounded);
      finish_products<1>(gradient, rounded);
      weight = rounded.unpacked();
    } else {
      finish_products<0>(gradient, weight);
    }
    softmax.differentiate(weight, gradient, p, example, statistics);

    // dQ needs the dS of every warpgroup. With two stages, the last step's barrier has already freed this one.
    if constexpr (Tiles::kScoreStages == 1) sync_consumers();
    store_fragment(d_scores, gradient, warp_key);
    if constexpr (Tiles::kSerialScores) {
      exchange_scores();
      finish_products<0>(d_values);  // dQ takes the registers of P.
      start_d_queries_and_keys(operand<SumOver::kColumns>(d_scores, group_key));
    } else {
      RegisterOperand rounded(gradient);
      pin(rounded);
      start_d_values(RegisterOperand(weight));
      exchange_scores();
      start_d_queries_and_keys(rounded);
    }

    // dQ leaves while the tensor cores work on dK.
    d_query_sender.acquire();
    finish_products<1>(d_values, d_queries);
    d_query_sender.send(p, block, step, group_query + warp % 4 * 16, group_column, d_queries);
    d_query_sender.release();

    finish_products<0>(d_keys);
    rows.release();
  }

  // The epilogue: dK and dV go out through the tiles that the walk has finished with.
  finish_key_gradient(d_keys, score.scale, mask, block.first_key() + warp_key);
  finish_key_gradient(d_values, survivor_scale(p), mask, block.first_key() + warp_key);
  static_assert(Tiles::kStages * Tiles::kQueries >= Tiles::kKeys, "Partial sums take twice the room of K and V.");
  sync_consumers();
  const Corner corner = {example, block.work.head, block.first_key()};
  const unsigned rest = send_rows(p.d_key.data, p.d_key_map, corner, keys.base, warp_key, d_keys);
  send_rows(p.d_value.data, p.d_value_map, corner, rest, warp_key, d_values);
  finish_reading();
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned ticket = draw_ticket<Options::kReproducible>(p);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch(p.key_map), prefetch(p.value_map), prefetch(p.query_map), prefetch(p.d_output_map);
    shared.keys_and_values.initialise(1);
    shared.loader_barrier.initialise(1);
    shared.row_pipeline.initialise(1, kConsumerWarps);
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
