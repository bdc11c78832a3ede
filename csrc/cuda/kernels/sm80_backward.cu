// The backward pass on mma.sync, for Ampere and newer.
//
// A block keeps a tile of K and V, and their gradients in registers, and walks along the queries of every head that
// reads them. A step has five products:
//
//   S = Q K^T     dP = dO V^T     then, with P and dS in shared memory,     dV += P^T dO     dK += dS^T Q     dQ = dS K
//
// The warps divide each product in the way that suits its shape. dQ is added, unscaled, to a float32 array of zeros.
#include "schedule.cuh"
#include "sm80_copy.cuh"
#include "sm80_score_gradient.cuh"
#include "turn.cuh"

using WeightTile = SharedTile<Element, Tiles::kQueries, Tiles::kKeys>;
static_assert(KeyTile::kBytes + ValueTile::kBytes + Tiles::kStages * (QueryTile::kBytes + OutputTile::kBytes) +
                  2 * WeightTile::kBytes ==
              Tiles::kSharedBytes);

using QueryShare = WarpShare<Tiles::kQueries, Tiles::kQueryGradientColumns, Tiles::QueryGradient>;
using KeyShare = WarpShare<Tiles::kKeys, Tiles::kHeadDim, Tiles::KeyGradient>;
using ValueShare = WarpShare<Tiles::kKeys, Tiles::kValueDim, Tiles::ValueGradient>;

// Writes the warp's share of dK or dV.
template <int kWidth, class Tensor, class Share, class Part>
DEVICE void write_share(const Parameters& p, const Tensor& gradient, Work work, const Share& share, const Part& part) {
  if (!share.active) return;
  UNROLLED_FOR (int r = 0; r < Part::kThreadRows; ++r) {
    const int key = work.tile * Tiles::kKeys + share.row + lane_row() + Part::row_step(r);
    write_row<kWidth>(row_of(gradient, work.example, work.head, key), key < p.keys, part, r, share.column);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const Work work = locate</*kLastTileFirst=*/Options::kReproducible>(p, draw_ticket(p));
  const Range heads = {work.head * p.heads_per_block, (work.head + 1) * p.heads_per_block};
  const int example = work.example, key_head = unsigned(heads.begin) / p.group, first_key = work.tile * Tiles::kKeys;

  const Mask mask(p, example);
  const Score score(p, example);
  GroupWalk walk(mask, work.tile, heads);

  const int warp = warp_index();
  const ScoreShare score_share(warp);
  const QueryShare query_share(warp);
  const KeyShare key_share(warp);
  const ValueShare value_share(warp);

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
    start_copy<Options::kHeadDim>(keys, p.key, example, key_head, first_key, mask.key_length);
    start_copy<Options::kValueDim>(values, p.value, example, key_head, first_key, mask.key_length);
    start_rows(step, 0);
  }

  KeyShare::Part d_keys;
  ValueShare::Part d_values;
  d_keys.clear();
  d_values.clear();

  for (int stage = 0; step; stage ^= Tiles::kStages - 1) {
    const QueryTile queries = query_stages.stage(stage);
    const OutputTile d_outputs = d_output_stages.stage(stage);

    // Q and dO have landed, and the last step's P, dS, Q and dO are free.
    finish_copies();
    const GroupWalk::Step next = walk.next();
    if (Tiles::kStages == 2 && next) start_rows(next, stage ^ 1);

    if (score_share.active) {
      score_gradient</*kThroughCap=*/true>(p, example, step.head, step, first_key, mask, score,
                                           {queries, keys, d_outputs, values}, score_share,
                                           [&](const Scores& weight, const Scores& gradient) {
                                             store_operand(weights, weight, score_share.row, score_share.column);
                                             store_operand(d_scores, gradient, score_share.row, score_share.column);
                                           });
    }
    __syncthreads();

    if (value_share.active) {
      multiply_add(d_values, left<SumOver::kRows>(weights, value_share.row),
                   right<SumOver::kRows>(d_outputs, value_share.column));
    }
    if (key_share.active) {
      multiply_add(d_keys, left<SumOver::kRows>(d_scores, key_share.row),
                   right<SumOver::kRows>(queries, key_share.column));
    }

    // With one stage, the next Q and dO can load only behind the last product.
    if (Tiles::kStages == 1 && next) {
      __syncthreads();
      start_rows(next, 0);
    }

    const Turn turn(p, example, step.head, step.index, work.tile);
    UNROLLED_FOR (int first = 0; first < Tiles::kHeadDim; first += Tiles::kQueryGradientColumns) {
      QueryShare::Part d_queries;
      d_queries.clear();
      if (query_share.active) {
        multiply_add(d_queries, left<SumOver::kColumns>(d_scores, query_share.row),
                     right<SumOver::kRows>(keys, first + query_share.column));
      }
      if (Options::kReproducible && first == 0) {
        if (warp == 0) turn.wait(mask);
        __syncthreads();
      }
      if (query_share.active) {
        add_query_gradient(p, mask, example, step.head, step.index * Tiles::kQueries + query_share.row,
                           first + query_share.column, d_queries);
      }
    }
    if constexpr (Options::kReproducible) {
      __syncthreads();
      if (warp == 0) turn.pass();
    }
    step = next;
  }

  finish_key_gradient(d_keys, score.scale, mask, first_key + key_share.row);
  finish_key_gradient(d_values, survivor_scale(p), mask, first_key + value_share.row);
  write_share<Options::kHeadDim>(p, p.d_key, work, key_share, d_keys);
  write_share<Options::kValueDim>(p, p.d_value, work, value_share, d_values);
}
