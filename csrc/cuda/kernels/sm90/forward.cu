// The forward pass on wgmma, for Hopper.
//
// A block stays on its multiprocessor and draws tiles of queries from a counter, longest first. The producer warp loads
// Q, K and V by TMA. Each consumer warpgroup owns 64 queries, and keeps the tensor cores busy during its softmax in two
// ways:
//
//   - it starts the next S = Q K^T together with the last O += P V, and does the softmax of the one under the other;
//   - the warpgroups alternate in starting their products (ping-pong), so that one's softmax also runs under another's.
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/splits.cuh"
#include "attention/walk.cuh"
#include "sm90/copy.cuh"
#include "sm90/mma.cuh"

static_assert(Tiles::kQueries == 64 * kConsumerGroups);

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;

using Scores = Fragment<16, Tiles::kKeys>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

// A tile of queries against one split of the keys. `head` is the tile's first. A negative `split` ends the work.
struct alignas(16) Job : Work {
  int split;
};

// The producer writes every pipeline, and the consumers read them.
struct Shared {
  Buffers<QueryTile> queries;
  Buffers<KeyTile, Tiles::kStages> keys;
  Buffers<ValueTile, Tiles::kStages> values;
  Buffers<OutputTile, Tiles::kStagesOutput> outputs;
  Job job;  // Travels with the queries.
  Pipeline<1> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline, value_pipeline;
  Mbarrier loader_barrier;
};
static_assert(sizeof(Shared) <= Tiles::kSharedBytes);

DEVICE Job draw_job(const Parameters& p) {
  unsigned index = 0;
  if (lane_index() == 0) index = atomicAdd(p.tickets_drawn, 1);
  index = uniform(index);
  if (index >= p.jobs) return {{}, -1};
  const unsigned splits = Tiles::kSplitKeys ? p.splits : 1;
  Work work = locate</*kLastTileFirst=*/Options::kRight>(p, index / splits);
  work.head *= Tiles::kPackedHeads;
  return {work, int(index % splits)};
}

DEVICE Walk<Along::kKeys> walk_of(const Parameters& p, const Mask& mask, Job job) {
  Walk<Along::kKeys> walk(mask, job.tile);
  if constexpr (Tiles::kSplitKeys) walk.keep_split(job.split, p.splits);
  return walk;
}

// With pack-GQA, the tensor map has its heads inside its rows.
DEVICE Corner query_corner(Job job) {
  const int query = query_tile_range(job.tile).begin;
  return Tiles::kPackedHeads == 1 ? Corner{job.example, job.head, query} : Corner{job.example, query, job.head};
}

// Loads in the order of use: K runs one tile ahead of V, and a job's first K does not wait for the last job's end.
DEVICE void produce(const Parameters& p, Shared& shared) {
  Writer<1> queries(shared.query_pipeline);
  Writer<Tiles::kStages> keys(shared.key_pipeline), values(shared.value_pipeline);
  Loader loader(shared.loader_barrier);

  for (Job job = draw_job(p); job.split >= 0; job = draw_job(p)) {
    const Mask mask(p, job.example);
    const int key_head = unsigned(job.head) / p.group;
    auto corner_of = [&](int example, Visit visit) { return Corner{example, key_head, visit.index * Tiles::kKeys}; };
    auto load_keys = [&](Visit visit) {
      keys.acquire();
      loader.load(shared.keys[keys.stage()], p.key_map, corner_of(key_example(p, job.example), visit), keys.full());
      keys.release();
    };

    auto walk = walk_of(p, mask, job);
    Visit visit = walk.next(job.head);
    if (visit) load_keys(visit);

    queries.acquire();
    if (elected()) shared.job = job;
    if (visit) loader.load(shared.queries[0], p.query_map, query_corner(job), queries.full());
    queries.release();

    while (visit) {
      const Visit next = walk.next(job.head);
      if (next) load_keys(next);
      // Q and K may be dirty beyond their lengths, since that reaches only scores that are discarded.
      values.acquire();
      loader.load_clean<Options::kKeyLengths>(shared.values[values.stage()], p.value_map,
                                              corner_of(value_example(p, job.example), visit), mask.key_length, p.keys,
                                              values.full());
      values.release();
      visit = next;
    }
  }

  queries.acquire();
  if (elected()) shared.job.split = -1;
  queries.release();
}

// The order of the warpgroups at the tensor cores. Each waits at a barrier of its own, which the one before it signals.
class PingPong {
 public:
  DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kConsumerGroups - 1) pass();
  }
  DEVICE void wait() const {
    if constexpr (Tiles::kPingPong) sync_at<256>(kFirstPingPong + group_);
  }
  DEVICE void pass() const {
    if constexpr (Tiles::kPingPong) arrive_at<256>(kFirstPingPong + (group_ + 1 == kConsumerGroups ? 0 : group_ + 1));
  }

 private:
  const int group_;
};

DEVICE void consume(const Parameters& p, Shared& shared, int warp) {
  Reader<1> queries(shared.query_pipeline);
  Reader<Tiles::kStages> keys(shared.key_pipeline), values(shared.value_pipeline);
  const PingPong ping_pong(warp / 4);

  while (true) {
    queries.acquire();
    const Job job = shared.job;
    if (job.split < 0) break;

    const Mask mask(p, job.example);
    const Score score(p, job.example);
    auto walk = walk_of(p, mask, job);
    auto place_at = [&](int key) { return ScorePlace(job.head, job.tile * Tiles::kQueries + 16 * warp, key); };

    Softmax<ScorePlace> softmax(score);
    Scores scores;
    Fragment<16, Tiles::kValueDim> output;
    output.clear();

    auto start_scores = [&] {
      start_product<Result::kAssign>(scores, operand<SumOver::kColumns>(shared.queries[0], warp / 4 * 64),
                                     operand<SumOver::kColumns>(shared.keys[keys.stage()]));
    };
    // Waits for the scores, but not for a P V that follows them, and turns them into weights.
    auto weigh = [&](Visit visit, auto output_running) {
      const auto tile = score.start_tile(visit, place_at(visit.index * Tiles::kKeys), mask);
      finish_products<output_running.value>(scores);
      keys.release();
      score.apply(scores, tile, mask);
      softmax.absorb(scores);
      if constexpr (Options::kDropout) softmax.sum_rounded(scores);
      drop(p, job.example, scores, tile.place);
    };
    // Summing the weights here shares their rounding, and keeps mma.sync from waiting behind this warpgroup's wgmma.
    auto round_weights = [&] {
      if constexpr (!Options::kDropout) softmax.sum_rounded(scores);
      return RegisterOperand(scores);
    };
    auto start_output = [&](RegisterOperand<Tiles::kKeys> weights) {
      if constexpr (Tiles::kRescaleEarly) softmax.rescale(output);
      values.acquire();
      start_product<Result::kAdd>(output, weights, operand<SumOver::kRows>(shared.values[values.stage()]));
    };

    // Finds the next tile and waits for its keys. As a branch, this also keeps ptxas from moving the wait for P V
    // ahead of the softmax that is meant to run under it.
    auto next_keys = [&] {
      const Visit visit = walk.next(job.head);
      if (visit) keys.acquire();
      return visit;
    };

    if (Visit visit = next_keys()) {
      start_scores();
      weigh(visit, Flag<false>{});
      RegisterOperand weights = round_weights();

      for (visit = next_keys(); visit;) {
        ping_pong.wait();
        start_scores();
        start_output(weights);
        ping_pong.pass();

        weigh(visit, Flag<true>{});
        pin(scores);
        visit = next_keys();

        finish_products<0>(output, scores);
        values.release();
        weights = round_weights();
        if constexpr (!Tiles::kRescaleEarly) softmax.rescale(output);
      }

      queries.release();
      start_output(weights);
      finish_products<0>(output);
      values.release();
    } else {
      queries.release();
    }

    // The epilogue.
    const OwnRows own = OwnRows::of(p, job.example);
    softmax.finish(p, job.example, job.split, mask, place_at(0), output, own);
    if constexpr (Tiles::kStagesOutput) {
      finish_reading();
      send_fragment(p.output_map, query_corner(job), shared.outputs[0], output, 16 * warp);
    } else {
      write_output(p, p.output, own, job.split, place_at(0), output);
    }
    softmax.write_remainder(p, own, job.split, place_at(0), output);
    if constexpr (Tiles::kSplitKeys) report_split(p);
  }
  finish_reading();
  if constexpr (Tiles::kSplitKeys) {
    merge_splits<kConsumerWarps>(p, blockIdx.x * kConsumerWarps + warp, gridDim.x * kConsumerWarps);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads, 1) KERNEL_NAME(const __grid_constant__ Parameters p) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch(p.key_map), prefetch(p.query_map), prefetch(p.value_map);
    shared.query_pipeline.initialise(1, kConsumerWarps);
    shared.key_pipeline.initialise(1, kConsumerWarps);
    shared.value_pipeline.initialise(1, kConsumerWarps);
    shared.loader_barrier.initialise(1);
    fence_for_async_units();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    become_producer();
    if (warp == 0) produce(p, shared);
  } else {
    become_consumer();
    consume(p, shared, warp - 4);
  }
}
