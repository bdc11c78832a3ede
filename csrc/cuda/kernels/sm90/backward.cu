// The backward pass on wgmma, for Hopper.
//
// A block keeps a tile of K and V, and their gradients in registers, and walks along the queries of every head that
// reads them. The scores are transposed, so that the weights and their gradient come out as left operands. A step is:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dQ = dS K     dK += dS^T Q
//
// The producer warp loads. A second warp, the dQ writer, adds each step's dQ, unscaled, to a float32 array of zeros.
#include "attention/schedule.cuh"
#include "attention/semaphore.cuh"
#include "attention/softmax_gradient.cuh"
#include "sm90/copy.cuh"
#include "sm90/mma.cuh"

// A warpgroup's part of a kRows x kColumns result. They divide the rows, 64 each, and if those run out the columns.
template <int kRows, int kColumns>
struct WarpgroupTile {
  static constexpr int kDown = kRows / 64, kAcross = kConsumerGroups / kDown, kWidth = kColumns / kAcross;
  static_assert(kRows % 64 == 0 && kDown * kAcross == kConsumerGroups);
  using Values = Fragment<16, kWidth>;

  const int row, column, warp_row;

  DEVICE explicit WarpgroupTile(unsigned warp)
      : row(warp / 4 % kDown * 64), column(warp / 4 / kDown % kAcross * kWidth), warp_row(row + warp % 4 * 16) {}
};
using ScorePart = WarpgroupTile<Tiles::kKeys, Tiles::kQueries>;
using QueryPart = WarpgroupTile<Tiles::kQueries, Tiles::kHeadDim>;
using KeyPart = WarpgroupTile<Tiles::kKeys, Tiles::kHeadDim>;
using ValuePart = WarpgroupTile<Tiles::kKeys, Tiles::kValueDim>;
using ScorePlace = Place<RowsAre::kKeys, ScorePart::Values>;

// How P and dS reach dV and dK depends on the registers that those two leave.
enum class Feed {
  kRegisters,  // Each warpgroup owns 64 keys, and feeds both from its registers.
  kSerial,     // The same, with no room for S beside dP: P is rounded first, and dS comes from shared memory.
  kShared,     // There is room for only 64 keys in all. Warpgroups divide the scores by queries, and exchange them.
};
constexpr Feed kTileFeed = ScorePart::kAcross > 1 ? Feed::kShared
                           : Tiles::kSerialScores ? Feed::kSerial
                                                  : Feed::kRegisters;
static_assert(kTileFeed != Feed::kSerial || !Options::kDropout, "There dV starts before the weights are dropped.");

// A warpgroup's columns must be a whole number of panels.
template <class T, int kRows, int kColumns, class Part>
using TileFor = SharedTile<T, kRows, kColumns, widest_span(Part::kWidth * sizeof(T))>;

using QueryTile = TileFor<Element, Tiles::kQueries, Tiles::kHeadDim, KeyPart>;
using OutputTile = TileFor<Element, Tiles::kQueries, Tiles::kValueDim, ValuePart>;
using KeyTile = TileFor<Element, Tiles::kKeys, Tiles::kHeadDim, QueryPart>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using WeightTile = SharedTile<Element, Tiles::kKeys, Tiles::kQueries>;
using QueryGradientTile = TileFor<float, Tiles::kQueries, Tiles::kHeadDim, QueryPart>;

// A tile's RowStatistics, laid out so that a thread reads those of two queries at once.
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

  DEVICE RowStatistics get(int even_query, bool next) const {
    auto of = [&](const float* field) {
      const float2 pair = *reinterpret_cast<const float2*>(field + even_query);
      return next ? pair.y : pair.x;
    };
    return {of(shift), of(log2_sum), of(delta)};
  }
};

// Where dQ has no room in shared memory, the consumers add it from their registers. If they must do that in order, the
// dQ writer holds the semaphore for them, and its pipeline runs the other way: it carries permission.
constexpr bool kStaged = Tiles::kStagesQueryGradient, kHasWriter = kStaged || Options::kReproducible;

struct Shared {
  Buffers<KeyTile> keys;
  Buffers<ValueTile> values;
  Buffers<QueryTile, Tiles::kStages> queries;
  Buffers<OutputTile, Tiles::kStages> d_outputs;
  Buffers<WeightTile, (kTileFeed == Feed::kShared ? 2 : 1) * Tiles::kScoreStages> scores;  // Of dS, then of P.
  Buffers<QueryGradientTile, kStaged> d_queries;
  Statistics statistics[Tiles::kStages];

  Mbarrier keys_and_values, loader_barrier;  // The producer signals, once; and its own.
  Pipeline<Tiles::kStages> row_pipeline;     // Q, dO and statistics: from the producer to the consumers.
  Pipeline<1> d_query_pipeline;              // From the consumers to the dQ writer.
};
static_assert(sizeof(Shared) <= Tiles::kSharedBytes);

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

DEVICE void produce(const Parameters& p, Shared& shared, unsigned ticket) {
  Block block(p, ticket);
  Loader loader(shared.loader_barrier);
  Writer<Tiles::kStages> rows(shared.row_pipeline);
  auto load_keys = [&](auto tile, const TensorMap& map, int example) {
    const Corner corner = {example, int(unsigned(block.heads.begin) / p.group), block.first_key()};
    loader.load_clean<Options::kKeyLengths>(tile, map, corner, block.mask.key_length, p.keys, shared.keys_and_values);
  };
  auto load_rows = [&](auto tile, const TensorMap& map, Corner corner) {
    loader.load_clean<Options::kQueryLengths>(tile, map, corner, block.mask.query_length, p.queries, rows.full());
  };

  GroupWalk::Step step = block.walk.next();
  if (step) {
    load_keys(shared.keys[0], p.key_map, key_example(p, block.work.example));
    load_keys(shared.values[0], p.value_map, value_example(p, block.work.example));
  }
  shared.keys_and_values.arrive();

  for (; step; step = block.walk.next()) {
    const Corner corner = block.corner_of(step);
    rows.acquire();
    load_rows(shared.queries[rows.stage()], p.query_map, corner);
    load_rows(shared.d_outputs[rows.stage()], p.d_output_map, corner);
    shared.statistics[rows.stage()].load(p, corner);
    rows.release();
  }
}

DEVICE void write_query_gradients(const Parameters& p, Shared& shared, unsigned ticket) {
  Block block(p, ticket);
  Cursor<kStaged ? Role::kReader : Role::kWriter, 1> slot(shared.d_query_pipeline);

  while (const GroupWalk::Step step = block.walk.next()) {
    const Corner corner = block.corner_of(step);
    const Semaphore semaphore(p, corner.example, step.head, step.index, block.work.tile);
    if constexpr (Options::kReproducible) semaphore.wait(block.mask);
    if constexpr (kStaged) {
      if constexpr (Options::kReproducible) fence_global_for_async_units();
      slot.acquire();
      if (elected()) start_write<Write::kAdd, Tiles::kHeadDim>(p.d_query_map, corner, shared.d_queries[0], 0, 0);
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

// Sends the warp's part of dK or dV out through the shared memory at `address`, and returns where that ends.
template <int kColumns, class T, class Part, class Values>
DEVICE unsigned send_part(T*, const TensorMap& map, Corner corner, unsigned address, Part part, const Values& values) {
  const TileFor<T, Tiles::kKeys, kColumns, Part> tile{address};
  send_fragment(map, corner, tile, values, part.warp_row, part.column);
  return tile.end();
}

DEVICE void exchange_scores() {
  fence_for_async_units();
  sync_consumers();
}

template <Feed kFeed>
DEVICE void consume(const Parameters& p, Shared& shared, unsigned ticket, int warp) {
  Block block(p, ticket);
  const Mask& mask = block.mask;
  const int example = block.work.example;
  const Score score(p, example);
  Reader<Tiles::kStages> rows(shared.row_pipeline);
  Cursor<kStaged ? Role::kWriter : Role::kReader, 1> d_query_slot(shared.d_query_pipeline);

  const ScorePart score_part(warp);
  const QueryPart query_part(warp);
  const KeyPart key_part(warp);
  const ValuePart value_part(warp);
  const KeyTile keys = shared.keys[0];
  const ValueTile values = shared.values[0];

  KeyPart::Values d_keys;
  ValuePart::Values d_values;
  d_keys.clear();
  d_values.clear();
  shared.keys_and_values.wait(0);

  for (int score_stage = 0; const GroupWalk::Step step = block.walk.next(); score_stage ^= Tiles::kScoreStages - 1) {
    const QueryTile queries = shared.queries[rows.stage()];
    const OutputTile d_outputs = shared.d_outputs[rows.stage()];
    const WeightTile d_scores = shared.scores[score_stage], weights = d_scores.stage(Tiles::kScoreStages);
    const int first_query = step.index * Tiles::kQueries;
    auto statistics = [&](int q) {
      const int even_query = score_part.column + lane_column() + ScorePart::Values::column_step(q - q % 2);
      return shared.statistics[rows.stage()].get(even_query, q % 2);
    };

    ScorePart::Values weight, gradient;
    QueryPart::Values d_queries;
    auto start_scores = [&](ScorePart::Values& result, auto by_key, auto by_query) {
      start_product<Result::kAssign>(result, operand<SumOver::kColumns>(by_key, score_part.row),
                                     operand<SumOver::kColumns>(by_query, score_part.column));
    };
    auto start_d_values = [&](auto left) {
      start_product<Result::kAdd>(d_values, left, operand<SumOver::kRows>(d_outputs, value_part.column));
    };
    auto start_d_queries_and_keys = [&](auto left) {
      start_product<Result::kAssign>(d_queries, operand<SumOver::kRows>(d_scores, query_part.row),
                                     operand<SumOver::kRows>(keys, query_part.column));
      start_product<Result::kAdd>(d_keys, left, operand<SumOver::kRows>(queries, key_part.column));
    };

    // P, while the tensor cores work on dP.
    const ScorePlace place(step.head, first_query + score_part.column, block.first_key() + score_part.warp_row);
    SoftmaxGradient<ScorePlace> softmax(score, place);
    rows.acquire();
    start_scores(weight, keys, queries);
    if constexpr (kFeed != Feed::kSerial) start_scores(gradient, values, d_outputs);
    finish_products<kFeed == Feed::kSerial ? 0 : 1>(weight);
    softmax.recompute_weights(weight, step, mask, statistics, shared.statistics[rows.stage()].shifted);

    // dS.
    if constexpr (kFeed == Feed::kSerial) {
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
    store_fragment(d_scores, gradient, score_part.warp_row, score_part.column);
    if constexpr (kFeed == Feed::kRegisters) {
      RegisterOperand rounded(gradient);
      pin(rounded);
      start_d_values(RegisterOperand(weight));
      exchange_scores();
      start_d_queries_and_keys(rounded);
    } else {
      if constexpr (kFeed == Feed::kShared) store_fragment(weights, weight, score_part.warp_row, score_part.column);
      exchange_scores();
      if constexpr (kFeed == Feed::kShared) start_d_values(operand<SumOver::kColumns>(weights));
      if constexpr (kFeed == Feed::kSerial) finish_products<0>(d_values);  // dQ takes the registers of P.
      start_d_queries_and_keys(operand<SumOver::kColumns>(d_scores, key_part.row));
    }

    // dQ leaves while the tensor cores work on dK.
    if constexpr (kHasWriter) d_query_slot.acquire();
    finish_products<1>(d_values, d_queries);
    if constexpr (kStaged) {
      store_fragment(shared.d_queries[0], d_queries, query_part.warp_row, query_part.column);
      fence_for_async_units();
    } else {
      add_query_gradient(p, mask, example, step.head, first_query + query_part.warp_row, query_part.column, d_queries);
    }
    if constexpr (kHasWriter) d_query_slot.release();

    finish_products<0>(d_keys);
    rows.release();
  }

  // The epilogue: dK and dV go out through the tiles that the walk has finished with.
  finish_key_gradient(d_keys, score.scale, mask, block.first_key() + key_part.warp_row);
  finish_key_gradient(d_values, survivor_scale(p), mask, block.first_key() + value_part.warp_row);
  static_assert(Tiles::kStages * Tiles::kQueries >= Tiles::kKeys, "Partial sums take twice the room of K and V.");
  sync_consumers();
  const Corner corner = {example, block.work.head, block.first_key()};
  const unsigned rest = send_part<Tiles::kHeadDim>(p.d_key.data, p.d_key_map, corner, keys.base, key_part, d_keys);
  send_part<Tiles::kValueDim>(p.d_value.data, p.d_value_map, corner, rest, value_part, d_values);
  finish_reading();
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const unsigned ticket = draw_ticket(p);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch(p.key_map), prefetch(p.value_map), prefetch(p.query_map), prefetch(p.d_output_map);
    shared.keys_and_values.initialise(1);
    shared.loader_barrier.initialise(1);
    shared.row_pipeline.initialise(1, kConsumerWarps);
    shared.d_query_pipeline.initialise(kStaged ? kConsumerWarps : 1, kStaged ? 1 : kConsumerWarps);
    fence_for_async_units();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0) produce(p, shared, ticket);
    if (warp == 1 && kHasWriter) write_query_gradients(p, shared, ticket);
  } else {
    become_consumer();
    consume<kTileFeed>(p, shared, ticket, warp - 4);
  }
}
