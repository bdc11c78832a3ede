// Sparse attention's `return_weights`: each entry's attention weight, summed over its keys and over a block's heads.
//
// A weight is known only once its row's statistics are, so this runs after the forward kernel, and gathers the keys
// again. Each warp recomputes the weights of 16 heads, and leaves their column sums in shared memory. One thread for
// each entry then adds those to the zeroed result, which only this block writes. So the sums have a fixed order.
#include "attention/weights.cuh"
#include "sm80/kv_cache_loader.cuh"
#include "sm80/mma.cuh"
#include "sm80/sparse_rows.cuh"

constexpr int kWarps = Tiles::kThreads / 32;

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using Scores = Fragment<16, Tiles::kKeys>;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

// Each warp's sum of the weights in each column of a tile.
struct ColumnSums {
  static constexpr int kBytes = kWarps * Tiles::kKeys * sizeof(float);
  unsigned base;

  DEVICE unsigned address(int warp, int column) const { return base + (warp * Tiles::kKeys + column) * sizeof(float); }

  DEVICE void store(int warp, const Scores& weights) const {
    UNROLLED_FOR (int c = 0; c < Scores::kThreadColumns; ++c) {
      float sum = 0;
      UNROLLED_FOR (int r = 0; r < Scores::kThreadRows; ++r) {
        sum += SparseRows::is_head(16 * warp + lane_row() + Scores::row_offset(r)) ? weights.at(r, c) : 0;
      }
      UNROLLED_FOR (int lane = 4; lane < 32; lane *= 2) sum += __shfl_xor_sync(kFullWarpMask, sum, lane);
      if (lane_row() == 0) store_shared(address(warp, lane_column() + Scores::column_offset(c)), __float_as_uint(sum));
    }
  }

  DEVICE float total(Range columns) const {
    float sum = 0;
    for (int column = columns.begin; column < columns.end; ++column) {
      UNROLLED_FOR (int warp = 0; warp < kWarps; ++warp) sum += __uint_as_float(load_shared(address(warp, column)));
    }
    return sum;
  }
};
static_assert(16 * kWarps == Tiles::kQueries);
static_assert(QueryTile::kBytes + KeyTile::kBytes + ColumnSums::kBytes == Tiles::kSharedBytes);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const WorkTile work = work_tile_at</*kLastTileFirst=*/Options::kRight>(p, blockIdx.x);
  const SparseRows rows(p, work);
  const int example = work.example, warp = warp_index();

  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  ChosenKeyIterator iterator(p, mask, work);

  const KeyTile keys{shared_address(shared_memory)};
  const QueryTile queries{keys.end()};
  const ColumnSums column_sums{queries.end()};
  KeyLoader<KeyTile> key_loader;
  auto load_keys = [&](GatheredKeys chosen) {
    key_loader.start(p, keys, p.key, p.key_scales, example, key_example(p, example), rows.key_head, chosen);
  };

  ChosenTile tile = iterator.next();
  if (!tile) return;
  rows.async_copy<Options::kHeadDim>(queries, p.query);
  load_keys(tile.keys);
  round_tiles_to_tf32(queries);
  SoftmaxStatistics statistics[ScoreCoords::kQueries];
  rows.load_statistics(p, statistics, 16 * warp);
  float* const entry_weights = row_pointer(p.entry_weights, example, work.head, work.tile);

  while (tile) {
    // After this barrier K has arrived, and the previous step's sums have been added.
    key_loader.wait(keys);
    Scores weights;
    weights.clear();
    gemm(weights, operand_a<Major::kK>(queries, 16 * warp), operand_b<Major::kK>(keys, 0));
    transform.apply(weights, transform.start_tile(tile, rows.coords<ScoreCoords>(16 * warp, 0), mask), mask);
    recompute_weights<ScoreCoords>(weights, transform, [&](int q) { return statistics[q]; }, /*has_shift=*/true);
    column_sums.store(warp, weights);
    __syncthreads();

    const unsigned column = threadIdx.x, place = tile.index * Tiles::kKeys + column, within = place % p.block_size;
    if ((tile = iterator.next())) load_keys(tile.keys);
    if (column < Tiles::kKeys && place < p.places && (column == 0 || within == 0)) {
      const Range columns = {int(column), int(column + p.block_size - within)};
      entry_weights[place / p.block_size] += column_sums.total(columns.clamp_end(Tiles::kKeys));
    }
  }
}
