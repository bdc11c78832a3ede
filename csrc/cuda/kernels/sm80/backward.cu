// The backward pass on mma.sync, for Ampere and newer.
//
// A block keeps one tile of K and V in shared memory, and dK and dV in registers. It iterates over the query tiles of
// every head that reads those keys. Each step has five GEMMs:
//
//   S = Q K^T     dP = dO V^T     then, with P and dS in shared memory,     dV += P^T dO     dK += dS^T Q     dQ = dS K
//
// Each GEMM has its own warp layout, to suit its shape. dQ is added, unscaled, to its accumulator in global memory.
#include "attention/query_gradient.cuh"
#include "attention/semaphore.cuh"
#include "attention/tile_scheduler.cuh"
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

using WeightTile = SharedTile<Element, Tiles::kQueries, Tiles::kKeys>;
static_assert(KeyTile::kBytes + ValueTile::kBytes + Tiles::kStages * (QueryTile::kBytes + OutputTile::kBytes) +
                  2 * WeightTile::kBytes ==
              Tiles::kSharedBytes);

using QueryWarpTile = WarpTile<Tiles::kQueries, Tiles::kQueryGradientColumns, Tiles::QueryGradient>;
using KeyWarpTile = WarpTile<Tiles::kKeys, Tiles::kHeadDim, Tiles::KeyGradient>;
using ValueWarpTile = WarpTile<Tiles::kKeys, Tiles::kValueDim, Tiles::ValueGradient>;

// Writes the warp's part of dK or dV.
template <int kWidth, class Tensor, class WarpTileType, class Accumulator>
DEVICE void store_key_gradient(const Parameters& p, const Tensor& gradient, WorkTile work,
                               const WarpTileType& warp_tile, const Accumulator& values) {
  if (!warp_tile.active) return;
  UNROLLED_FOR (int r = 0; r < Accumulator::kThreadRows; ++r) {
    const int key = work.tile * Tiles::kKeys + warp_tile.row + lane_row() + Accumulator::row_offset(r);
    store_global_row<kWidth>(row_pointer(gradient, work.example, work.head, key), key < p.keys, values, r,
                             warp_tile.column);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const WorkTile work =
      work_tile_at</*kLastTileFirst=*/Options::kReproducible>(p, logical_block_id<Options::kReproducible>(p));
  const Range heads = {work.head * p.heads_per_block, (work.head + 1) * p.heads_per_block};
  const int example = work.example, key_head = unsigned(heads.begin) / p.group_size,
            first_key = work.tile * Tiles::kKeys;

  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  GroupTileIterator iterator(mask, work.tile, heads);

  const int warp = warp_index();
  const ScoreWarpTile score_warp(warp);
  const QueryWarpTile query_warp(warp);
  const KeyWarpTile key_warp(warp);
  const ValueWarpTile value_warp(warp);

  const KeyTile keys{shared_address(shared_memory)};
  const ValueTile values{keys.end()};
  const QueryTile query_stages{values.end()};
  const OutputTile d_output_stages{query_stages.stage(Tiles::kStages).base};
  const WeightTile weights{d_output_stages.stage(Tiles::kStages).base}, d_scores{weights.end()};
  auto load_queries = [&](GroupTileIterator::Step step, int stage) {
    const int first = step.index * Tiles::kQueries, length = mask.query_length;
    async_copy_tile<Options::kHeadDim>(query_stages.stage(stage), p.query, example, step.head, first, length);
    async_copy_tile<Options::kValueDim>(d_output_stages.stage(stage), p.d_output, example, step.head, first, length);
  };

  GroupTileIterator::Step step = iterator.next();
  if (step) {
    async_copy_tile<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
    async_copy_tile<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key,
                                        mask.key_length);
    load_queries(step, 0);
    round_tiles_to_tf32(keys, values);
  }

  KeyWarpTile::Accumulator d_keys;
  ValueWarpTile::Accumulator d_values;
  d_keys.clear();
  d_values.clear();

  for (int stage = 0; step; stage ^= Tiles::kStages - 1) {
    const QueryTile queries = query_stages.stage(stage);
    const OutputTile d_outputs = d_output_stages.stage(stage);

    // After this barrier Q and dO have arrived, and the previous step's P, dS, Q and dO may be overwritten.
    wait_for_tiles(queries, d_outputs);
    const GroupTileIterator::Step next = iterator.next();
    if (Tiles::kStages == 2 && next) load_queries(next, stage ^ 1);

    if (score_warp.active) {
      compute_score_gradient<GradientOf::kProducts>(
          p, example, step.head, step, first_key, mask, transform, {queries, keys, d_outputs, values}, score_warp,
          [&](const Scores& weight, const Scores& gradient, const Scores&) {
            store_operand(weights, weight, score_warp.row, score_warp.column);
            store_operand(d_scores, gradient, score_warp.row, score_warp.column);
          });
    }
    __syncthreads();

    if (value_warp.active) {
      gemm(d_values, operand_a<Major::kMN>(weights, value_warp.row),
           operand_b<Major::kMN>(d_outputs, value_warp.column));
    }
    if (key_warp.active) {
      gemm(d_keys, operand_a<Major::kMN>(d_scores, key_warp.row), operand_b<Major::kMN>(queries, key_warp.column));
    }

    // With one stage, loading the next Q and dO can overlap only the dQ GEMM, which reads neither.
    if (Tiles::kStages == 1 && next) {
      __syncthreads();
      load_queries(next, 0);
    }

    const Semaphore semaphore(p, example, step.head, step.index, work.tile);
    UNROLLED_FOR (int first = 0; first < Tiles::kHeadDim; first += Tiles::kQueryGradientColumns) {
      QueryWarpTile::Accumulator d_queries;
      d_queries.clear();
      if (query_warp.active) {
        gemm(d_queries, operand_a<Major::kK>(d_scores, query_warp.row),
             operand_b<Major::kMN>(keys, first + query_warp.column));
      }
      if (Options::kReproducible && first == 0) {
        if (warp == 0) semaphore.wait(mask);
        __syncthreads();
      }
      if (query_warp.active) {
        atomic_add_query_gradient(p, mask, example, step.head, step.index * Tiles::kQueries + query_warp.row,
                                  first + query_warp.column, d_queries);
      }
    }
    if constexpr (Options::kReproducible) {
      __syncthreads();
      if (warp == 0) semaphore.signal();
    }
    step = next;
  }

  // The epilogue.
  scale_and_mask_key_gradient(d_keys, transform.scale, mask, first_key + key_warp.row);
  scale_and_mask_key_gradient(d_values, dropout_scale(p), mask, first_key + value_warp.row);
  store_key_gradient<Options::kHeadDim>(p, p.d_key, work, key_warp, d_keys);
  store_key_gradient<Options::kValueDim>(p, p.d_value, work, value_warp, d_values);
}
