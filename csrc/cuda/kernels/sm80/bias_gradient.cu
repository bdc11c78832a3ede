// The gradient of the bias, or with kIsAlibi that of ALiBi's slopes. Both kernel families use this kernel.
//
// A block owns one tile of the result, and sums dS over every example and head that shares it. That repeats two of the
// backward pass's GEMMs, but needs no atomics and no buffer beyond the bias's own shape, and is always reproducible.
//
// For a bias that is broadcast over the queries, that would give too few blocks. A block then takes one head's column
// of tiles, and each row of warps writes its column sums, which XLA adds up. The slopes' gradient works the same way,
// with each element of dS multiplied by minus its ALiBi distance.
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

static_assert(QueryTile::kBytes + KeyTile::kBytes + OutputTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);
static_assert(ScoreWarpTile::kWarps * 32 == Tiles::kThreads);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  constexpr bool kPerQuery = Options::Bias::kPerQuery && !kIsAlibi;
  unsigned index = blockIdx.x;
  const int key_tile = pop_coordinate(index, ceil_div(p.keys, Tiles::kKeys)), first_key = key_tile * Tiles::kKeys;
  const int query_tile = pop_coordinate(index, kPerQuery ? ceil_div(p.queries, Tiles::kQueries) : 1);
  const int bias_head = pop_coordinate(index, p.heads / p.heads_per_block), bias_example = index;

  const QueryTile queries{shared_address(shared_memory)};
  const KeyTile keys{queries.end()};
  const OutputTile d_outputs{keys.end()};
  const ValueTile values{d_outputs.end()};
  const ScoreWarpTile warp_tile(warp_index());
  Scores sum;
  sum.clear();

  for (int i = 0; i < p.examples_per_block; ++i) {
    const int example = p.block_examples[bias_example * p.examples_per_block + i];
    const Mask mask(p, example);
    const ScoreTransform transform(p, example);
    TileIterator<Along::kQueries> iterator(mask, key_tile);
    if constexpr (kPerQuery) iterator.restrict_to({query_tile, query_tile + 1});

    for (int head = bias_head * p.heads_per_block; head < (bias_head + 1) * p.heads_per_block; ++head) {
      iterator.reset();
      while (const TileInfo tile_info = iterator.next(head)) {
        const int first_query = tile_info.index * Tiles::kQueries, key_head = unsigned(head) / p.group_size;
        async_copy_tile<Options::kHeadDim>(queries, p.query, example, head, first_query, mask.query_length);
        async_copy_tile<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
        async_copy_tile<Options::kValueDim>(d_outputs, p.d_output, example, head, first_query, mask.query_length);
        async_copy_tile<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key,
                                            mask.key_length);
        wait_for_tiles(queries, keys, d_outputs, values);
        auto add = [&](const Scores&, const Scores& gradient, const Scores&) {
          const ScoreCoords coords(head, first_query + warp_tile.row, first_key + warp_tile.column);
          const AlibiDistances<ScoreCoords> distances(p, example, coords);
          Scores::for_each(
              [&](int q, int k) { sum.at(q, k) += gradient.at(q, k) * (kIsAlibi ? -distances.at(q, k) : 1); });
        };
        compute_score_gradient<GradientOf::kBias>(p, example, head, tile_info, first_key, mask, transform,
                                                  {queries, keys, d_outputs, values}, warp_tile, add);
        __syncthreads();
      }
    }
  }

  const ScoreCoords coords(0, query_tile * Tiles::kQueries + warp_tile.row, first_key + warp_tile.column);
  auto write = [&](int row, int k, float value) {
    float* entries = row_pointer(p.d_bias, bias_example, bias_head, row) + coords.key_origin();
    if (coords.key_below(k, p.keys)) entries[coords.relative_key(k)] = value;
  };
  if constexpr (kPerQuery) {
    coords.for_each([&](int q, int k) {
      if (coords.query_below(q, p.queries)) write(coords.query(q), k, sum.at(q, k));
    });
  } else {
    UNROLLED_FOR (int k = 0; k < ScoreCoords::kKeys; ++k) {
      float column = 0;
      UNROLLED_FOR (int q = 0; q < ScoreCoords::kQueries; ++q) column += sum.at(q, k);
      UNROLLED_FOR (int distance = 4; distance < 32; distance *= 2) {
        column += __shfl_xor_sync(kFullWarpMask, column, distance);
      }
      if (lane_row() == 0) write(warp_tile.row / ScoreWarpTile::kWarpRows, k, column);
    }
  }
}
