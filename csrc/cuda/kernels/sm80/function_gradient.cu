// The gradients of the arrays that a `score_mod` reads, for both kernel families.
//
// A block keeps a tile of K and V, and walks along one head's queries. That repeats two of the backward pass's
// products, but leaves that kernel its registers, and runs only where such a gradient is wanted.
#include "attention/learned_sums.cuh"
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

using Sums = LearnedSums<ScorePlace>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + OutputTile::kBytes + ValueTile::kBytes + Sums::kSharedBytes ==
              Tiles::kSharedBytes);
static_assert(ScorePart::kWarps * 32 == Tiles::kThreads);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  unsigned index = blockIdx.x;
  const int head = take(index, p.heads), example = take(index, p.examples), key_tile = index;
  const int first_key = key_tile * Tiles::kKeys, key_head = unsigned(head) / p.group;

  const QueryTile queries{shared_address(shared_memory)};
  const KeyTile keys{queries.end()};
  const OutputTile d_outputs{keys.end()};
  const ValueTile values{d_outputs.end()};
  const ScorePart part(warp_index());

  const Mask mask(p, example);
  const Score score(p, example);
  Walk<Along::kQueries> walk(mask, key_tile);
  Visit visit = walk.next(head);
  if (!visit) return;
  start_copy<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
  start_copy<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key, mask.key_length);
  round_copies(keys, values);

  for (; visit; visit = walk.next(head)) {
    const int first_query = visit.index * Tiles::kQueries;
    start_copy<Options::kHeadDim>(queries, p.query, example, head, first_query, mask.query_length);
    start_copy<Options::kValueDim>(d_outputs, p.d_output, example, head, first_query, mask.query_length);
    finish_copies(queries, d_outputs);

    const ScorePlace place(head, first_query + part.row, first_key + part.column);
    score_gradient<GradientOf::kFunctionResults>(
        p, example, head, visit, first_key, mask, score, {queries, keys, d_outputs, values}, part,
        [&](const Scores&, const Scores& gradient, const Scores& function_inputs) {
          Sums sums{values.end(), example, head, first_query, first_key, place, function_inputs, gradient};
          add_score_mod_gradients(p, sums);
        });
    __syncthreads();
  }
}
