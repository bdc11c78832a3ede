// The tangent pass on mma.sync, for both kernel families. With a prime for a tangent, it gives each row's sums
//
//   (P * S') V + P V'   and   P * S',   where S' follows from Q' K^T + Q K'^T.
//
// The weights come from the statistics of the forward pass, so there is no running maximum and nothing to rescale.
// Otherwise the plan is that kernel's: a block keeps a tile of queries and walks along the keys, each warp owns whole
// rows, and the buffers of keys and of values are each refilled while the other's products run.
#include "attention/dropout.cuh"
#include "attention/schedule.cuh"
#include "attention/score_tangent.cuh"
#include "attention/weights.cuh"
#include "sm80/copy.cuh"
#include "sm80/mma.cuh"

constexpr int kRowWarps = Tiles::kThreads / 32 / Tiles::kValueWarps;
constexpr int kWarpRows = Tiles::kQueries / kRowWarps, kWarpColumns = Tiles::kValueDim / Tiles::kValueWarps;

// A tile of an input, and after it one of its tangent if that is `kMoving`. Rows have kWidth elements in global memory.
template <int kRows, int kColumns, int kWidth, bool kMoving>
struct Pair {
  using Tile = SharedTile<Element, kRows, kColumns>;
  static constexpr int kBytes = (1 + kMoving) * Tile::kBytes;
  const Tile value, tangent;

  DEVICE explicit Pair(unsigned address) : value{address}, tangent{value.end()} {}
  DEVICE unsigned end() const { return kMoving ? tangent.end() : value.end(); }

  template <class Tensor, class Tangent>
  DEVICE void start(const Tensor& values, int example, const Tangent& tangents, const int* tangent_examples, int head,
                    int first_row, int length) const {
    start_copy<kWidth>(value, values, example, head, first_row, length);
    if constexpr (kMoving) start_copy<kWidth>(tangent, tangents, __ldg(tangent_examples), head, first_row, length);
  }

  DEVICE void finish() const {
    if constexpr (kMoving) round_copies(tangent);
    finish_copies(value);
  }
};

using Queries = Pair<Tiles::kQueries, Tiles::kHeadDim, Options::kHeadDim, Moving::kQuery>;
using Keys = Pair<Tiles::kKeys, Tiles::kHeadDim, Options::kHeadDim, Moving::kKey>;
using Values = Pair<Tiles::kKeys, Tiles::kValueDim, Options::kValueDim, Moving::kValue>;
static_assert(Queries::kBytes + Keys::kBytes + Values::kBytes == Tiles::kSharedBytes);

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const Work work = locate</*kLastTileFirst=*/Options::kRight>(p, blockIdx.x);
  const int example = work.example, head = work.head, key_head = unsigned(head) / p.group;
  const int first_row = work.tile * Tiles::kQueries, warp_row = warp_index() % kRowWarps * kWarpRows;
  const int warp_column = Tiles::kValueWarps == 1 ? 0 : warp_index() / kRowWarps * kWarpColumns;

  const Mask mask(p, example);
  const Score score(p, example);
  Walk<Along::kKeys> walk(mask, work.tile);

  const Keys keys(shared_address(shared_memory));
  const Values values(keys.end());
  const Queries queries(values.end());
  auto start_keys = [&](Visit visit) {
    keys.start(p.key, key_example(p, example), p.t1_key, p.t1_key_examples + example, key_head,
               visit.index * Tiles::kKeys, mask.key_length);
  };

  Visit visit = walk.next(head);
  if (visit) {
    queries.start(p.query, example, p.t1_query, p.t1_query_examples + example, head, first_row, mask.query_length);
    start_keys(visit);
    queries.finish();
  }

  const ScorePlace rows(head, first_row + warp_row, 0);
  RowWeights statistics[ScorePlace::kQueries];
  float totals[ScorePlace::kQueries] = {};  // Of this lane's columns.
  bool shifted = false;
  UNROLLED_FOR (int q = 0; q < ScorePlace::kQueries; ++q) {
    statistics[q] = RowWeights::load(p, example, head, rows.query(q));
    shifted |= statistics[q].shift != 0;
  }
  shifted = any_lane(shifted);
  Fragment<kWarpRows, kWarpColumns> output;
  output.clear();

  while (visit) {
    const int first_key = visit.index * Tiles::kKeys;

    // S and S', while V and V' load.
    keys.finish();
    values.start(p.value, value_example(p, example), p.t1_value, p.t1_value_examples + example, key_head, first_key,
                 mask.key_length);
    const auto tile = score.start_tile(visit, ScorePlace(head, first_row + warp_row, first_key), mask);
    const ScoreTangent<ScorePlace> changes(p, example, tile, mask);
    auto add_scores = [&](Scores& sum, Queries::Tile of_queries, Keys::Tile of_keys) {
      multiply_add(sum, left<SumOver::kColumns>(of_queries, warp_row), right<SumOver::kColumns>(of_keys, 0));
    };
    Scores weights, tangents;
    weights.clear(), tangents.clear();
    add_scores(weights, queries.value, keys.value);
    if constexpr (Moving::kQuery) add_scores(tangents, queries.tangent, keys.value);
    if constexpr (Moving::kKey) add_scores(tangents, queries.value, keys.tangent);
    changes.apply(score, weights, tangents, mask);

    // P and P * S', and their products with the values, while the next K and K' load.
    values.finish();
    visit = walk.next(head);
    if (visit) start_keys(visit);
    recompute_weights<ScorePlace>(weights, score, [&](int q) { return statistics[q]; }, shifted);
    const Noise<ScorePlace> noise(p, example, tile.place);
    ScorePlace::for_each([&](int q, int k) {
      float &weight = weights.at(q, k), &tangent = tangents.at(q, k);
      tangent = weight == 0 ? 0 : weight * tangent;
      // Summed as the product with V sees it, so that what the values have in common cancels when the output's part
      // goes.
      if constexpr (kTf32) tangent = __uint_as_float(round_to_tf32(__float_as_uint(tangent)));
      totals[q] += kTf32 ? tangent : to_float<Element>(pack<Element>(tangent, 0));
      if (!noise.survives(q, k)) weight = tangent = 0;
    });
    multiply_add(output, RegisterOperand<Scores>{tangents}, right<SumOver::kRows>(values.value, warp_column));
    if constexpr (Moving::kValue) {
      multiply_add(output, RegisterOperand<Scores>{weights}, right<SumOver::kRows>(values.tangent, warp_column));
    }
  }

  // The epilogue. A row with nothing to attend to gives zeros, whatever the values hold.
  output.for_each([&](int r, int c) {
    output.at(r, c) = statistics[r].log2_sum == kInfinity ? 0 : output.at(r, c) * survivor_scale(p);
  });
  UNROLLED_FOR (int q = 0; q < ScorePlace::kQueries; ++q) {
    const int query = rows.query(q);
    const float total = quad_sum(totals[q]);
    write_row<Options::kValueDim>(row_of(p.t_output, example, head, query), query < p.queries, output, q, warp_column);
    if (query < p.queries && warp_column + lane_column() == 0)
      p.t_log_sum_exp[head_start(p, example, head, p.queries) + query] = total;
  }
}
