// Split-KV: merges the results that several blocks found for the same rows, within the same launch.
//
// Each warp reports when it has written its rows. Merging warps wait for all of those reports, which is safe because
// they begin only when every split has been drawn by a block that is running.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/wait.cuh"

DEVICE void report_split(const Parameters& p) {
  __syncwarp();
  if (lane_index() == 0) increment_release(p.splits_written);
}

// What one split found for four columns of a row.
struct Piece {
  float row_max = -kInfinity, row_sum = 0, max_logit = -kInfinity;
  float output[4] = {};
  uint2 remainder = {};  // Four bfloat16.
};

// Several lanes divide a piece's splits, at most this many each. All their loads are then in flight together.
constexpr int kSplitsPerLane = 8;

// Combines `x` over those lanes, which are `apart` from one another.
template <class Combine>
DEVICE float over_splits(float x, int apart, Combine combine) {
  for (; apart < 32; apart *= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, apart));
  return x;
}

// Merges four columns of a row, as `merge_parts` in jax_attn/_problem/rows.py defines it.
DEVICE void merge_piece(const Parameters& p, unsigned row, int column, int apart, bool writes) {
  const int query = row % p.queries, head = row / p.queries % p.heads, example = row / p.queries / p.heads;

  const int splits = Options::Storage::kListsJobs ? p.row_splits[example * p.queries + query] : p.splits;
  Piece pieces[kSplitsPerLane];
  UNROLLED_FOR (int i = 0; i < kSplitsPerLane; ++i) {
    const int split = (32 * i + lane_index()) / apart;
    if (split >= splits) continue;
    const int slot = slot_of(p, example, split);
    const int64 index = head_start(p, slot, head, p.queries) + query;
    const auto [x, y, z, w] = *reinterpret_cast<const float4*>(row_of(p.output, slot, head, query) + column);
    pieces[i] = {p.row_max[index], p.row_sum[index], Options::kMaxLogit ? p.max_logit[index] : 0, {x, y, z, w}};
    if constexpr (Options::kOutputRemainder) {
      pieces[i].remainder = *reinterpret_cast<const uint2*>(row_of(p.output_remainder, slot, head, query) + column);
    }
  }
  auto largest = [&](auto of) {
    float x = -kInfinity;
    UNROLLED_FOR (const Piece& piece : pieces) x = fmaxf(x, of(piece));
    return over_splits(x, apart, [](float a, float b) { return fmaxf(a, b); });
  };
  auto total = [&](auto of) {
    float x = 0;
    UNROLLED_FOR (const Piece& piece : pieces) x += of(piece);
    return over_splits(x, apart, [](float a, float b) { return a + b; });
  };

  const float origin = largest([](const Piece& piece) { return piece.row_sum == 0 ? -kInfinity : piece.row_max; });
  UNROLLED_FOR (Piece& piece : pieces) {
    if (piece.row_sum != 0) piece.row_sum *= __expf(piece.row_max - origin);
  }
  const float row_sum = total([](const Piece& piece) { return piece.row_sum; });
  const float inverse = row_sum == 0 ? 0 : __fdividef(1, row_sum);
  float output[4], remainder[4];
  UNROLLED_FOR (int c = 0; c < 4; ++c) {
    output[c] = total([&](const Piece& piece) { return piece.row_sum * inverse * piece.output[c]; });
    if constexpr (Options::kOutputRemainder) {
      remainder[c] = rounding_loss<Element>(output[c]) + total([&](const Piece& piece) {
                       const unsigned pair = c < 2 ? piece.remainder.x : piece.remainder.y;
                       return piece.row_sum * inverse * to_float<BFloat16>(pair >> c % 2 * 16);
                     });
    }
  }
  const float max_logit = Options::kMaxLogit ? largest([](const Piece& piece) { return piece.max_logit; }) : 0;

  if (!writes) return;
  auto write = [&](const auto& to, const float (&values)[4]) {
    auto* merged = row_of(to, example, head, query) + column;
    write_pair(merged, values[0], values[1]);
    write_pair(merged + 2, values[2], values[3]);
  };
  write(p.merged_output, output);
  if constexpr (Options::kOutputRemainder) write(p.merged_output_remainder, remainder);
  if (column == 0) {
    p.merged_row_max[row] = origin == -kInfinity ? 0 : origin;
    p.merged_row_sum[row] = row_sum;
    if constexpr (Options::kMaxLogit) p.merged_max_logit[row] = max_logit;
  }
}

// The share of one of so many merging `warps`. Each job's results come from kWarpsPerJob warps.
template <int kWarpsPerJob>
DEVICE void merge_splits(const Parameters& p, unsigned warp, unsigned warps) {
  constexpr unsigned kPiecesPerRow = Options::kValueDim / 4;
  const unsigned pieces = p.result_examples * p.heads * p.queries * kPiecesPerRow, at_once = p.pieces_per_warp;
  if (warp * at_once >= pieces) return;
  wait_until_equal(p.splits_written, p.jobs * kWarpsPerJob);

  for (unsigned first = warp * at_once; first < pieces; first += warps * at_once) {
    const unsigned piece = min(first + lane_index() % at_once, pieces - 1);
    merge_piece(p, piece / kPiecesPerRow, piece % kPiecesPerRow * 4, at_once, first + lane_index() == piece);
  }
}
