// The gradient of the bias, or with kOfSlopes that of ALiBi's slopes, for both kernel families.
//
// A block owns a tile of the result, and sums the scores' gradient over every example and head that shares it. That
// repeats two of the backward pass's products, but needs no atomics and no buffer beyond the bias's own shape, and is
// always reproducible.
//
// A bias that all queries share would leave too few blocks that way. There a block takes one head's column of tiles,
// and each row of warps writes its column sums, for XLA to add up. So it is for the slopes, where each term of those
// sums has its score's distance as a factor.
#include "sm80/copy.cuh"
#include "sm80/score_gradient.cuh"

static_assert(QueryTile::kBytes + KeyTile::kBytes + OutputTile::kBytes + ValueTile::kBytes == Tiles::kSharedBytes);
static_assert(ScorePart::kWarps * 32 == Tiles::kThreads);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  constexpr bool kPerQuery = Options::Bias::kPerQuery && !kOfSlopes;
  unsigned index = blockIdx.x;
  const int key_tile = take(index, ceil_div(p.keys, Tiles::kKeys)), first_key = key_tile * Tiles::kKeys;
  const int query_tile = take(index, kPerQuery ? ceil_div(p.queries, Tiles::kQueries) : 1);
  const int own_head = take(index, p.heads / p.heads_per_block), own_example = index;

  const QueryTile queries{shared_address(shared_memory)};
  const KeyTile keys{queries.end()};
  const OutputTile d_outputs{keys.end()};
  const ValueTile values{d_outputs.end()};
  const ScorePart part(warp_index());
  Scores sum;
  sum.clear();

  for (int reader = 0; reader < p.examples_per_block; ++reader) {
    const int example = p.readers[own_example * p.examples_per_block + reader];
    const Mask mask(p, example);
    const Score score(p, example);
    Walk<Along::kQueries> walk(mask, key_tile);
    if constexpr (kPerQuery) walk.keep({query_tile, query_tile + 1});

    for (int head = own_head * p.heads_per_block; head < (own_head + 1) * p.heads_per_block; ++head) {
      walk.rewind();
      while (const Visit visit = walk.next(head)) {
        const int first_query = visit.index * Tiles::kQueries, key_head = unsigned(head) / p.group;
        start_copy<Options::kHeadDim>(queries, p.query, example, head, first_query, mask.query_length);
        start_copy<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, mask.key_length);
        start_copy<Options::kValueDim>(d_outputs, p.d_output, example, head, first_query, mask.query_length);
        start_copy<Options::kValueDim>(values, p.value, value_example(p, example), key_head, first_key,
                                       mask.key_length);
        finish_copies(queries, keys, d_outputs, values);
        auto add = [&](const Scores&, const Scores& gradient, const Scores&) {
          const ScorePlace place(head, first_query + part.row, first_key + part.column);
          const Distances<ScorePlace> distances(p, example, place);
          Scores::for_each(
              [&](int q, int k) { sum.at(q, k) += gradient.at(q, k) * (kOfSlopes ? -distances.at(q, k) : 1); });
        };
        score_gradient<GradientOf::kBias>(p, example, head, visit, first_key, mask, score,
                                          {queries, keys, d_outputs, values}, part, add);
        __syncthreads();
      }
    }
  }

  const ScorePlace place(0, query_tile * Tiles::kQueries + part.row, first_key + part.column);
  auto write = [&](int row, int k, float value) {
    float* entries = row_of(p.d_bias, own_example, own_head, row) + place.key_origin();
    if (place.key_below(k, p.keys)) entries[place.key_step(k)] = value;
  };
  if constexpr (kPerQuery) {
    place.for_each([&](int q, int k) {
      if (place.query_below(q, p.queries)) write(place.query(q), k, sum.at(q, k));
    });
  } else {
    UNROLLED_FOR (int k = 0; k < ScorePlace::kKeys; ++k) {
      float column = 0;
      UNROLLED_FOR (int q = 0; q < ScorePlace::kQueries; ++q) column += sum.at(q, k);
      UNROLLED_FOR (int distance = 4; distance < 32; distance *= 2)
        column += __shfl_xor_sync(kAllLanes, column, distance);
      if (lane_row() == 0) write(part.row / ScorePart::kWarpRows, k, column);
    }
  }
}
