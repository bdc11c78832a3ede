// The gradients of the arrays that a `score_mod` reads. Both kernel families use this kernel.
//
// A block keeps one tile of K and V, and iterates over one head's query tiles. That repeats two of the backward pass's
// GEMMs, but costs the main backward kernel no registers, and runs only if such a gradient is requested.
#include "attention/mod_gradients.cuh"
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

using Reducer = ModGradientReducer<ScoreCoords>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + OutputTile::kBytes + ValueTile::kBytes + Reducer::kSharedBytes ==
              Tiles::kSharedBytes);
static_assert(ScoreWarpTile::kWarps * 32 == Tiles::kThreads);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  unsigned index = blockIdx.x;
  const int head = pop_coordinate(index, p.heads), example = pop_coordinate(index, p.examples), key_tile = index;
  const int first_key = key_tile * Tiles::kKeys, key_head = unsigned(head) / p.group_size;

  const QueryTile queries{shared_address(shared_memory)};
  const KeyTile keys{queries.end()};
  const OutputTile d_outputs{keys.end()};
  const ValueTile values{d_outputs.end()};
  const ScoreWarpTile warp_tile(warp_index());

  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  TileIterator<Along::kQueries> iterator(mask, key_tile);
  TileInfo tile_info = iterator.next(head);
  if (!tile_info) return;
  async_copy_tile<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
  async_copy_tile<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key, mask.key_length);
  round_tiles_to_tf32(keys, values);

  for (; tile_info; tile_info = iterator.next(head)) {
    const int first_query = tile_info.index * Tiles::kQueries;
    async_copy_tile<Options::kHeadDim>(queries, p.query, example, head, first_query, mask.query_length);
    async_copy_tile<Options::kValueDim>(d_outputs, p.d_output, example, head, first_query, mask.query_length);
    wait_for_tiles(queries, d_outputs);

    const ScoreCoords coords(head, first_query + warp_tile.row, first_key + warp_tile.column);
    compute_score_gradient<GradientOf::kModOutput>(
        p, example, head, tile_info, first_key, mask, transform, {queries, keys, d_outputs, values}, warp_tile,
        [&](const Scores&, const Scores& gradient, const Scores& mod_inputs) {
          Reducer reducer{values.end(), example, head, first_query, first_key, coords, mod_inputs, gradient};
          add_score_mod_gradients(p, reducer);
        });
    __syncthreads();
  }
}
