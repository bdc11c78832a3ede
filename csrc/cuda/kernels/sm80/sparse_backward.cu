// The backward pass of sparse attention on mma.sync.
//
// A block keeps Q and dO of one query's heads in shared memory, and their dQ in registers. It iterates over that
// query's list, and gathers each tile of K and V. A step has the five GEMMs of backward.cu, but here dQ is the sum that
// stays in the block, while dK and dV are added to global memory, Tiles::kKeyGradientColumns columns at a time.
//
// If the values are the keys' first columns (MLA), they are read from the key tile, and dV is added to dK in registers.
#include "attention/key_gradient_sums.cuh"
#include "sm80/kv_cache_loader.cuh"
#include "sm80/score_gradient.cuh"
#include "sm80/sparse_rows.cuh"

using WeightTile = SharedTile<Element, Tiles::kQueries, Tiles::kKeys>;
static_assert(KeyTile::kBytes + !kLatent * ValueTile::kBytes + QueryTile::kBytes + OutputTile::kBytes +
                  2 * WeightTile::kBytes ==
              Tiles::kSharedBytes);
static_assert(!kLatent || KeyTile::kSwizzleBytes == ValueTile::kSwizzleBytes, "V is then the first panels of K.");

constexpr int kColumnsAtOnce = Tiles::kKeyGradientColumns;
static_assert(Tiles::kHeadDim % kColumnsAtOnce == 0 && Tiles::kValueDim % kColumnsAtOnce == 0);

using QueryWarpTile = WarpTile<Tiles::kQueries, Tiles::kHeadDim, Tiles::QueryGradient>;
using KeyWarpTile = WarpTile<Tiles::kKeys, kColumnsAtOnce, Tiles::KeyGradient>;

template <class Frag>
DEVICE void multiply(Frag& fragment, float factor) {
  Frag::for_each([&](int r, int c) { fragment.at(r, c) *= factor; });
}

// Computes the warp's part of dK and dV for one tile, from P and dS, and adds it to the rows of `keys`.
DEVICE void add_key_gradients(const Parameters& p, const SparseRows& rows, GatheredKeys keys, const InputTiles& tiles,
                              WeightTile weights, WeightTile d_scores, float scale, const KeyWarpTile& warp_tile) {
  KeyWarpTile::Accumulator terms;
  auto add_product = [&](WeightTile transposed, auto tile, int column) {
    gemm(terms, operand_a<Major::kMN>(transposed, warp_tile.row), operand_b<Major::kMN>(tile, column));
  };

  const auto d_keys =
      key_gradient_sums<Options::kHeadDim>(p, p.d_key, p.largest_d_key, key_example(p, rows.example), rows.key_head);
#pragma unroll 1
  for (int first = 0; first < Tiles::kHeadDim; first += kColumnsAtOnce) {
    terms.clear();
    add_product(d_scores, tiles.queries, first + warp_tile.column);
    multiply(terms, scale);
    if (kLatent && first < Tiles::kValueDim) add_product(weights, tiles.d_outputs, first + warp_tile.column);
    d_keys.add(terms, keys, warp_tile.row, first + warp_tile.column);
  }
  if constexpr (kLatent) return;

  const auto d_values = key_gradient_sums<Options::kValueDim>(p, p.d_value, p.largest_d_value,
                                                              value_example(p, rows.example), rows.key_head);
#pragma unroll 1
  for (int first = 0; first < Tiles::kValueDim; first += kColumnsAtOnce) {
    terms.clear();
    add_product(weights, tiles.d_outputs, first + warp_tile.column);
    d_values.add(terms, keys, warp_tile.row, first + warp_tile.column);
  }
}

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  const WorkTile work = work_tile_at</*kLastTileFirst=*/Options::kRight>(p, blockIdx.x);
  const SparseRows rows(p, work);
  const int example = work.example;

  const Mask mask(p, example);
  const ScoreTransform transform(p, example);
  ChosenKeyIterator iterator(p, mask, work);

  const int warp = warp_index();
  const ScoreWarpTile score_warp(warp);
  const QueryWarpTile query_warp(warp);
  const KeyWarpTile key_warp(warp);

  const QueryTile queries{shared_address(shared_memory)};
  const OutputTile d_outputs{queries.end()};
  const WeightTile weights{d_outputs.end()}, d_scores{weights.end()};
  const KeyTile keys{d_scores.end()};
  const ValueTile values{kLatent ? keys.base : keys.end()};
  const InputTiles tiles{queries, keys, d_outputs, values};
  auto load_keys_and_values = [&](GatheredKeys chosen) {
    KeyLoader<KeyTile>().start(p, keys, p.key, p.key_scales, example, key_example(p, example), rows.key_head, chosen);
    if constexpr (kLatent) return;
    ValueLoader<ValueTile>().start(p, values, p.value, p.value_scales, example, value_example(p, example),
                                   rows.key_head, chosen);
  };

  ChosenTile tile = iterator.next();
  if (tile) {
    rows.async_copy<Options::kHeadDim>(queries, p.query);
    rows.async_copy<Options::kValueDim>(d_outputs, p.d_output);
    load_keys_and_values(tile.keys);
    round_tiles_to_tf32(queries, d_outputs);
  }
  BackwardStatistics statistics[ScoreCoords::kQueries];
  rows.load_statistics(p, statistics, score_warp.row);
  const auto coords = rows.coords<ScoreCoords>(score_warp.row, score_warp.column);

  QueryWarpTile::Accumulator d_queries;
  d_queries.clear();

  while (tile) {
    // After this barrier K and V have arrived, and the previous step's P and dS may be overwritten.
    if constexpr (!kLatent) round_tiles_to_tf32(values);
    wait_for_tiles(keys);
    if (score_warp.active) {
      compute_score_gradient<GradientOf::kProducts>(
          p, example, transform.start_tile(tile, coords, mask), statistics, mask, transform, tiles, score_warp,
          [&](const Scores& weight, const Scores& gradient, const Scores&) {
            store_operand(weights, weight, score_warp.row, score_warp.column);
            store_operand(d_scores, gradient, score_warp.row, score_warp.column);
          });
    }
    __syncthreads();

    if (query_warp.active && !(Options::kReproducible && p.finds_largest_terms)) {
      gemm(d_queries, operand_a<Major::kK>(d_scores, query_warp.row), operand_b<Major::kMN>(keys, query_warp.column));
    }

    // The GEMMs for dK and dV read neither K nor V, so the next ones load meanwhile.
    const GatheredKeys current_keys = tile.keys;
    if ((tile = iterator.next())) {
      __syncthreads();
      load_keys_and_values(tile.keys);
    }
    if (key_warp.active) add_key_gradients(p, rows, current_keys, tiles, weights, d_scores, transform.scale, key_warp);
  }

  // The epilogue. With a traced scale, XLA needs the unscaled dQ for that scale's gradient.
  if (!query_warp.active || (Options::kReproducible && p.finds_largest_terms)) return;
  if constexpr (!Options::kTracedScale) multiply(d_queries, transform.scale);
  UNROLLED_FOR (int r = 0; r < QueryWarpTile::Accumulator::kThreadRows; ++r) {
    const int row = query_warp.row + lane_row() + QueryWarpTile::Accumulator::row_offset(r);
    store_global_row<Options::kHeadDim>(rows.pointer(p.d_query, row), rows.is_head(row), d_queries, r,
                                        query_warp.column);
  }
}
