// The backward pass on mma.sync, for Ampere and newer.
//
// A block keeps a tile of K and V, and their gradients in registers, and walks along the queries of every head that
// reads them. A step has five products:
//
//   S = Q K^T     dP = dO V^T     then, with P and dS in shared memory,     dV += P^T dO     dK += dS^T Q     dQ = dS K
//
// The warps divide each product in the way that suits its shape. dQ is added, unscaled, to its sums in global memory.
#include "attention/query_gradient.cuh"
#include "attention/schedule.cuh"
#include "attention/semaphore.cuh"
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

using WeightTile = SharedTile<Element, Tiles::kQueries, Tiles::kKeys>;
static_assert(KeyTile::kBytes + ValueTile::kBytes + Tiles::kStages * (QueryTile::kBytes + OutputTile::kBytes) +
                  2 * WeightTile::kBytes ==
              Tiles::kSharedBytes);

using QueryPart = WarpTile<Tiles::kQueries, Tiles::kQueryGradientColumns, Tiles::QueryGradient>;
using KeyPart = WarpTile<Tiles::kKeys, Tiles::kHeadDim, Tiles::KeyGradient>;
using ValuePart = WarpTile<Tiles::kKeys, Tiles::kValueDim, Tiles::ValueGradient>;

// Writes the warp's part of dK or dV.
template <int kWidth, class Tensor, class Part, class Values>
DEVICE void write_part(const Parameters& p, const Tensor& gradient, Work work, const Part& part, const Values& values) {
  if (!part.active) return;
  UNROLLED_FOR (int r = 0; r < Values::kThreadRows; ++r) {
    const int key = work.tile * Tiles::kKeys + part.row + lane_row() + Values::row_step(r);
    write_row<kWidth>(row_of(gradient, work.example, work.head, key), key < p.keys, values, r, part.column);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const Work work = locate</*kLastTileFirst=*/Options::kReproducible>(p, draw_ticket<Options::kReproducible>(p));
  const Range heads = {work.head * p.heads_per_block, (work.head + 1) * p.heads_per_block};
  const int example = work.example, key_head = unsigned(heads.begin) / p.group, first_key = work.tile * Tiles::kKeys;

  const Mask mask(p, example);
  const Score score(p, example);
  GroupWalk walk(mask, work.tile, heads);

  const int warp = warp_index();
  const ScorePart score_part(warp);
  const QueryPart query_part(warp);
  const KeyPart key_part(warp);
  const ValuePart value_part(warp);

  const KeyTile keys{shared_address(shared_memory)};
  const ValueTile values{keys.end()};
  const QueryTile query_stages{values.end()};
  const OutputTile d_output_stages{query_stages.stage(Tiles::kStages).base};
  const WeightTile weights{d_output_stages.stage(Tiles::kStages).base}, d_scores{weights.end()};
  auto start_rows = [&](GroupWalk::Step step, int stage) {
    const int first = step.index * Tiles::kQueries, length = mask.query_length;
    start_copy<Options::kHeadDim>(query_stages.stage(stage), p.query, example, step.head, first, length);
    start_copy<Options::kValueDim>(d_output_stages.stage(stage), p.d_output, example, step.head, first, length);
  };

  GroupWalk::Step step = walk.next();
  if (step) {
    start_copy<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
    start_copy<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key, mask.key_length);
    start_rows(step, 0);
    round_copies(keys, values);
  }

  KeyPart::Values d_keys;
  ValuePart::Values d_values;
  d_keys.clear();
  d_values.clear();

  for (int stage = 0; step; stage ^= Tiles::kStages - 1) {
    const QueryTile queries = query_stages.stage(stage);
    const OutputTile d_outputs = d_output_stages.stage(stage);

    // Q and dO have landed, and the last step's P, dS, Q and dO are free.
    finish_copies(queries, d_outputs);
    const GroupWalk::Step next = walk.next();
    if (Tiles::kStages == 2 && next) start_rows(next, stage ^ 1);

    if (score_part.active) {
      score_gradient<GradientOf::kProducts>(p, example, step.head, step, first_key, mask, score,
                                            {queries, keys, d_outputs, values}, score_part,
                                            [&](const Scores& weight, const Scores& gradient, const Scores&) {
                                              store_operand(weights, weight, score_part.row, score_part.column);
                                              store_operand(d_scores, gradient, score_part.row, score_part.column);
                                            });
    }
    __syncthreads();

    if (value_part.active) {
      multiply_add(d_values, left<SumOver::kRows>(weights, value_part.row),
                   right<SumOver::kRows>(d_outputs, value_part.column));
    }
    if (key_part.active) {
      multiply_add(d_keys, left<SumOver::kRows>(d_scores, key_part.row),
                   right<SumOver::kRows>(queries, key_part.column));
    }

    // With one stage, the next Q and dO can load only behind the last product.
    if (Tiles::kStages == 1 && next) {
      __syncthreads();
      start_rows(next, 0);
    }

    const Semaphore semaphore(p, example, step.head, step.index, work.tile);
    UNROLLED_FOR (int first = 0; first < Tiles::kHeadDim; first += Tiles::kQueryGradientColumns) {
      QueryPart::Values d_queries;
      d_queries.clear();
      if (query_part.active) {
        multiply_add(d_queries, left<SumOver::kColumns>(d_scores, query_part.row),
                     right<SumOver::kRows>(keys, first + query_part.column));
      }
      if (Options::kReproducible && first == 0) {
        if (warp == 0) semaphore.wait(mask);
        __syncthreads();
      }
      if (query_part.active) {
        add_query_gradient(p, mask, example, step.head, step.index * Tiles::kQueries + query_part.row,
                           first + query_part.column, d_queries);
      }
    }
    if constexpr (Options::kReproducible) {
      __syncthreads();
      if (warp == 0) semaphore.signal();
    }
    step = next;
  }

  // The epilogue.
  finish_key_gradient(d_keys, score.scale, mask, first_key + key_part.row);
  finish_key_gradient(d_values, survivor_scale(p), mask, first_key + value_part.row);
  write_part<Options::kHeadDim>(p, p.d_key, work, key_part, d_keys);
  write_part<Options::kValueDim>(p, p.d_value, work, value_part, d_values);
}
