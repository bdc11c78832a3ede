// The first half of a backward step on mma.sync: from tiles of Q, K, dO and V to the weights and the scores' gradient.
#pragma once

#include "attention/softmax_gradient.cuh"
#include "sm80/mma.cuh"

using QueryTile = SharedTile<Element, Tiles::kQueries, Tiles::kHeadDim>;
using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using OutputTile = SharedTile<Element, Tiles::kQueries, Tiles::kValueDim>;
using ValueTile = SharedTile<Element, Tiles::kKeys, Tiles::kValueDim>;

using ScorePart = WarpTile<Tiles::kQueries, Tiles::kKeys, Tiles::Scores>;
using Scores = ScorePart::Values;
using ScorePlace = Place<RowsAre::kQueries, Scores>;

struct Operands {
  QueryTile queries;
  KeyTile keys;
  OutputTile d_outputs;
  ValueTile values;
};

// Computes the warp's part of the tile (head, query tile `visit`, first_key) and hands `use` the dropped-out weights,
// the gradient, and what `SoftmaxGradient` has kept.
template <GradientOf kOf, class Use>
DEVICE void score_gradient(const Parameters& p, int example, int head, Visit visit, int first_key, const Mask& mask,
                           const Score& score, const Operands& tiles, const ScorePart& part, Use use) {
  const ScorePlace place(head, visit.index * Tiles::kQueries + part.row, first_key + part.column);
  const auto tile = score.start_tile(visit, place, mask);
  RowStatistics rows[ScorePlace::kQueries];
  bool shifted = false;
  UNROLLED_FOR (int q = 0; q < ScorePlace::kQueries; ++q) {
    rows[q] = RowStatistics::load(p, example, head, place.query(q));
    shifted |= rows[q].shift != 0;
  }
  auto statistics = [&](int q) { return rows[q]; };

  Scores weights, gradient;
  weights.clear();
  multiply_add(weights, left<SumOver::kColumns>(tiles.queries, part.row),
               right<SumOver::kColumns>(tiles.keys, part.column));
  SoftmaxGradient<ScorePlace, kOf> softmax(score, tile);
  softmax.recompute_weights(weights, mask, statistics, any_lane(shifted));

  gradient.clear();
  multiply_add(gradient, left<SumOver::kColumns>(tiles.d_outputs, part.row),
               right<SumOver::kColumns>(tiles.values, part.column));
  softmax.differentiate(weights, gradient, p, example, statistics);
  use(weights, gradient, softmax.kept());
}
