// The tangent (JVP) pass on mma.sync. Both kernel families use this kernel. Writing X' for the tangent of X, it
// computes
//
//   (P * S') V + P V'   and   rowsum(P * S'),   where S' follows from Q' K^T + Q K'^T.
//
// P is recomputed from the forward pass's statistics, so there is no running maximum and no rescaling. Otherwise it is
// organised like the forward kernel: a block keeps one tile of queries and iterates over the key tiles, each warp owns
// whole rows, and the key and value buffers are each refilled while the GEMMs on the other run.
#include "attention/dropout.cuh"
#include "attention/score_tangent.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/weights.cuh"
#include "sm80/copy.cuh"
#include "sm80/mma.cuh"

constexpr int kRowWarps = Tiles::kThreads / 32 / Tiles::kValueWarps;
constexpr int kWarpRows = Tiles::kQueries / kRowWarps, kWarpColumns = Tiles::kValueDim / Tiles::kValueWarps;

// A shared-memory tile of an input, followed by one of its tangent if kHasTangent. Rows have kWidth elements in global
// memory.
template <int kRows, int kColumns, int kWidth, bool kHasTangent>
struct TileWithTangent {
  using Tile = SharedTile<Element, kRows, kColumns>;
  static constexpr int kBytes = (1 + kHasTangent) * Tile::kBytes;
  const Tile primal, tangent;

  DEVICE explicit TileWithTangent(unsigned address) : primal{address}, tangent{primal.end()} {}
  DEVICE unsigned end() const { return kHasTangent ? tangent.end() : primal.end(); }

  template <class Tensor, class Tangent>
  DEVICE void start(const Tensor& primals, int example, const Tangent& tangents, const int* tangent_examples, int head,
                    int first_row, int length) const {
    async_copy_tile<kWidth>(primal, primals, example, head, first_row, length);
    if constexpr (kHasTangent) {
      async_copy_tile<kWidth>(tangent, tangents, __ldg(tangent_examples), head, first_row, length);
    }
  }

  DEVICE void wait() const {
    if constexpr (kHasTangent) round_tiles_to_tf32(tangent);
    wait_for_tiles(primal);
  }
};

using Queries = TileWithTangent<Tiles::kQueries, Tiles::kHeadDim, Options::kHeadDim, HasTangent::kQuery>;
using Keys = TileWithTangent<Tiles::kKeys, Tiles::kHeadDim, Options::kHeadDim, HasTangent::kKey>;
using Values = TileWithTangent<Tiles::kKeys, Tiles::kValueDim, Options::kValueDim, HasTangent::kValue>;
static_assert(Queries::kBytes + Keys::kBytes + Values::kBytes == Tiles::kSharedBytes);

using Scores = Fragment<kWarpRows, Tiles::kKeys>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const WorkTile work = work_tile_at</*kLastTileFirst=*/Options::kRight>(p, blockIdx.x);
  const int example = work.example, head = work.head, key_head = unsigned(head) / p.group_size;
  const int first_row = work.tile * Tiles::kQueries, warp_row = warp_index() % kRowWarps * kWarpRows;
  const int warp_column = Tiles::kValueWarps == 1 ? 0 : warp_index() / kRowWarps * kWarpColumns;

  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  TileIterator<Along::kKeys> iterator(mask, work.tile);

  const Keys keys(shared_address(shared_memory));
  const Values values(keys.end());
  const Queries queries(values.end());
  auto load_keys = [&](TileInfo tile_info) {
    keys.start(p.key, key_example(p, example), p.t1_key, p.t1_key_examples + example, key_head,
               tile_info.index * Tiles::kKeys, mask.key_length);
  };

  TileInfo tile_info = iterator.next(head);
  if (tile_info) {
    queries.start(p.query, example, p.t1_query, p.t1_query_examples + example, head, first_row, mask.query_length);
    load_keys(tile_info);
    queries.wait();
  }

  const ScoreCoords rows(head, first_row + warp_row, 0);
  SoftmaxStatistics statistics[ScoreCoords::kQueries];
  float row_sums[ScoreCoords::kQueries] = {};  // Over this lane's columns only.
  bool has_shift = false;
  UNROLLED_FOR (int q = 0; q < ScoreCoords::kQueries; ++q) {
    statistics[q] = SoftmaxStatistics::load(p, example, head, rows.query(q));
    has_shift |= statistics[q].shift != 0;
  }
  has_shift = warp_any(has_shift);
  Fragment<kWarpRows, kWarpColumns> output_accumulator;
  output_accumulator.clear();

  while (tile_info) {
    const int first_key = tile_info.index * Tiles::kKeys;

    // S and S', while V and V' load.
    keys.wait();
    values.start(p.value, value_example(p, example), p.t1_value, p.t1_value_examples + example, key_head, first_key,
                 mask.key_length);
    const auto tile = transform.start_tile(tile_info, ScoreCoords(head, first_row + warp_row, first_key), mask);
    const ScoreTangent<ScoreCoords> score_tangent(p, example, tile, mask);
    auto add_scores = [&](Scores& sum, Queries::Tile query_tile, Keys::Tile key_tile) {
      gemm(sum, operand_a<Major::kK>(query_tile, warp_row), operand_b<Major::kK>(key_tile, 0));
    };
    Scores weights, tangents;
    weights.clear(), tangents.clear();
    add_scores(weights, queries.primal, keys.primal);
    if constexpr (HasTangent::kQuery) add_scores(tangents, queries.tangent, keys.primal);
    if constexpr (HasTangent::kKey) add_scores(tangents, queries.primal, keys.tangent);
    score_tangent.apply(transform, weights, tangents, mask);

    // P and P * S', and their products with the values, while the next K and K' load.
    values.wait();
    tile_info = iterator.next(head);
    if (tile_info) load_keys(tile_info);
    recompute_weights<ScoreCoords>(weights, transform, [&](int q) { return statistics[q]; }, has_shift);
    const DropoutMask<ScoreCoords> dropout(p, example, tile.coords);
    ScoreCoords::for_each([&](int q, int k) {
      float &weight = weights.at(q, k), &tangent = tangents.at(q, k);
      tangent = weight == 0 ? 0 : weight * tangent;
      // Sums P * S' after rounding, exactly as the GEMM with V sees it. The caller subtracts this sum times the output,
      // and any offset that all values share then cancels.
      if constexpr (kTf32) tangent = __uint_as_float(round_to_tf32(__float_as_uint(tangent)));
      row_sums[q] += kTf32 ? tangent : to_float<Element>(pack_pair<Element>(tangent, 0));
      if (!dropout.keeps(q, k)) weight = tangent = 0;
    });
    gemm(output_accumulator, RegisterOperand<Scores>{tangents}, operand_b<Major::kMN>(values.primal, warp_column));
    if constexpr (HasTangent::kValue) {
      gemm(output_accumulator, RegisterOperand<Scores>{weights}, operand_b<Major::kMN>(values.tangent, warp_column));
    }
  }

  // The epilogue. A fully masked row gives zeros, even if the values hold NaN.
  output_accumulator.for_each([&](int r, int c) {
    output_accumulator.at(r, c) =
        statistics[r].log2_sum == kInfinity ? 0 : output_accumulator.at(r, c) * dropout_scale(p);
  });
  UNROLLED_FOR (int q = 0; q < ScoreCoords::kQueries; ++q) {
    const int query = rows.query(q);
    const float row_sum = quad_sum(row_sums[q]);
    store_global_row<Options::kValueDim>(row_pointer(p.t_output, example, head, query), query < p.queries,
                                         output_accumulator, q, warp_column);
    if (query < p.queries && warp_column + lane_column() == 0) {
      p.t_log_sum_exp[head_offset(p, example, head, p.queries) + query] = row_sum;
    }
  }
}
