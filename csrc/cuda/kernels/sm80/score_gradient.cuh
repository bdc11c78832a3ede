// The first half of a backward step on mma.sync: computes P and dS from tiles of Q, K, dO and V.
#pragma once

#include "attention/softmax_gradient.cuh"
#include "sm80/mma.cuh"

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;

using ScoreWarpTile = WarpTile<Tiles::kQueries, Tiles::kKeys, Tiles::Scores>;
using Scores = ScoreWarpTile::Accumulator;
using ScoreCoords = ThreadCoords<RowAxis::kQueries, Scores>;

struct InputTiles {
  QueryTile queries;
  KeyTile keys;
  OutputTile d_outputs;
  ValueTile values;
};

// Computes the warp's part of the score tile `tile`, where the thread's rows have the statistics `rows`. It then calls
// `consume(weights after dropout, gradient, SoftmaxGradient::saved())`.
template <GradientOf kTarget, class Consumer>
DEVICE void compute_score_gradient(const Parameters& p, int example, const ScoreTile<ScoreCoords>& tile,
                                   const BackwardStatistics (&rows)[ScoreCoords::kQueries], const Mask& mask,
                                   const ScoreTransform& transform, const InputTiles& tiles,
                                   const ScoreWarpTile& warp_tile, Consumer consume) {
  bool has_shift = false;
  UNROLLED_FOR (int q = 0; q < ScoreCoords::kQueries; ++q) has_shift |= rows[q].shift != 0;
  auto statistics = [&](int q) { return rows[q]; };

  Scores weights, gradient;
  weights.clear();
  gemm(weights, operand_a<Major::kK>(tiles.queries, warp_tile.row), operand_b<Major::kK>(tiles.keys, warp_tile.column));
  SoftmaxGradient<ScoreCoords, kTarget> softmax(transform, tile);
  softmax.recompute_weights(weights, mask, statistics, warp_any(has_shift));

  gradient.clear();
  gemm(gradient, operand_a<Major::kK>(tiles.d_outputs, warp_tile.row),
       operand_b<Major::kK>(tiles.values, warp_tile.column));
  softmax.differentiate(weights, gradient, p, example, statistics);
  consume(weights, gradient, softmax.saved());
}

// The same for the score tile at (head, query tile `tile_info`, first_key), whose statistics it loads.
template <GradientOf kTarget, class Consumer>
DEVICE void compute_score_gradient(const Parameters& p, int example, int head, TileInfo tile_info, int first_key,
                                   const Mask& mask, const ScoreTransform& transform, const InputTiles& tiles,
                                   const ScoreWarpTile& warp_tile, Consumer consume) {
  const ScoreCoords coords(head, tile_info.index * Tiles::kQueries + warp_tile.row, first_key + warp_tile.column);
  const auto tile = transform.start_tile(tile_info, coords, mask);
  BackwardStatistics rows[ScoreCoords::kQueries];
  UNROLLED_FOR (int q = 0; q < ScoreCoords::kQueries; ++q) {
    rows[q] = BackwardStatistics::load(p, example, head, coords.query(q));
  }
  compute_score_gradient<kTarget>(p, example, tile, rows, mask, transform, tiles, warp_tile, consume);
}
