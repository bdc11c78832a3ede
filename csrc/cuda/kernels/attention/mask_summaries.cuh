// Per-tile summaries of the masks that are arrays, by which tiles are skipped.
//
// Usually XLA has computed them, in jax_attn/_backends/cuda/mask_summaries.py. In decoding, where hardly any two tiles
// share one and a launch costs more than the summaries do, the lane that classifies a tile computes them from the mask.
#pragma once

#include "attention/thread_coords.cuh"

// How much of a tile is visible: the OR, over the tile, of 1 for True and 2 for False.
enum class Coverage { kFull = 1, kEmpty = 2, kPartial = 3 };

// How many query positions a tile covers. If the packed heads do not divide its rows, the leftover rows hold one more.
// In sparse attention each query has its own keys, and so its own tiles.
constexpr int kPositionsPerTile = Options::kChosenKeys ? 1 : Tiles::kQueries / Tiles::kPackedHeads;

// One tile's entry in XLA's array of a pair of integers for each tile.
template <class Pairs>
DEVICE int2 look_up_pair(const Pairs& pairs, int example, int tile) {
  return reinterpret_cast<const int2*>(pairs.data + example * pairs.batch)[tile];
}

// The minimum and maximum of one tile of kSize segment ids or positions. `tokens` has `length` for each example.
template <int kSize, class Pairs>
DEVICE int2 tile_min_max(const int* tokens, const Pairs& summaries, int example, int length, int tile) {
  if constexpr (!Tiles::kSummarisesMasks) return look_up_pair(summaries, example, tile);
  tokens += int64(example) * length + tile * kSize;
  const int last = min(kSize, length - tile * kSize) - 1;

  // Each round's loads are in flight together. They are spread over the tile, so later rounds find theirs in the cache.
  constexpr int kRounds = ceil_div(kSize, 8);
  int2 bounds = {0x7FFFFFFF, -0x7FFFFFFF - 1};
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    UNROLLED_FOR (int i = 0; i < kSize; i += kRounds) {
      const int token = __ldg(tokens + min(round + i, last));
      bounds = {min(bounds.x, token), max(bounds.y, token)};
    }
  }
  return bounds;
}

// A tile's coverage by the dense mask, from the example's packed `words`, whose layout `MaskBits` describes.
DEVICE Coverage summarise_dense_mask(const Parameters& p, const unsigned* words, int first_head, int query_tile,
                                     int key_tile) {
  static_assert(!Tiles::kSummarisesMasks || 128 % Tiles::kKeys == 0);
  const unsigned first_query = query_tile * kPositionsPerTile, first_key = key_tile * Tiles::kKeys;
  words += first_head * p.mask.head + first_query * p.mask.row + first_key / 128 * p.mask.column;
  const unsigned heads = p.mask.head ? Tiles::kPackedHeads : 1;
  const unsigned queries = p.mask.row ? min(kPositionsPerTile, p.queries - int(first_query)) : 1;

  unsigned any = 0, all = ~0u;
#pragma unroll 4
  for (unsigned row = 0; row < heads * queries; ++row) {
    const unsigned head = p.mask.head ? row % Tiles::kPackedHeads : 0;
    const unsigned query = p.mask.head ? row / Tiles::kPackedHeads : row;
    const auto [x, y, z, w] = __ldg(reinterpret_cast<const uint4*>(words + head * p.mask.head + query * p.mask.row));
    any |= x | y | z | w, all &= x & y & z & w;
  }
  const unsigned tile_bits = unsigned((uint64{1} << Tiles::kKeys / 4) - 1) << first_key % 128 / 4;
  return !(any & tile_bits) ? Coverage::kEmpty : ~all & tile_bits ? Coverage::kPartial : Coverage::kFull;
}
