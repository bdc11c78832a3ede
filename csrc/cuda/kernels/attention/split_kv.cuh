// Split-KV: merges the partial results that several blocks computed for the same rows, within the same launch.
//
// Each warp increments a counter when it has written its partial results. Merging warps wait until all have done so.
// That cannot deadlock, because merging begins only after running blocks have claimed every split.
#pragma once

#include "attention/softmax.cuh"
#include "attention/varlen_scheduler.cuh"
#include "ptx/wait.cuh"

DEVICE void signal_split_written(const Parameters& p) {
  __syncwarp();
  if (lane_index() == 0) atomic_increment_release(p.splits_written);
}

// One split's partial result for a chunk, which is four consecutive columns of one row.
struct SplitPartial {
  float row_max = -kInfinity, row_sum = 0, max_logit = -kInfinity;
  float output[4] = {};
  uint2 remainder = {};  // Four bfloat16.
};

constexpr unsigned kChunksPerRow = Options::kValueDim / 4;

// Several lanes share a chunk's splits, at most this many each, so that all their loads are in flight together.
constexpr int kSplitsPerLane = 8;

// Reduces `x` over the lanes that share a chunk, which are `lane_stride` apart.
template <class Combine>
DEVICE float reduce_over_splits(float x, int lane_stride, Combine combine) {
  for (; lane_stride < 32; lane_stride *= 2) x = combine(x, __shfl_xor_sync(kFullWarpMask, x, lane_stride));
  return x;
}

// Merges one chunk over all splits, as `merge_parts` in jax_attn/_problem/rows.py defines it.
DEVICE void merge_chunk(const Parameters& p, unsigned row, int column, int lane_stride, bool writes) {
  const int query = row % p.queries, head = row / p.queries % p.heads, example = row / p.queries / p.heads;

  const int splits = Options::Storage::kVarlenSchedule ? p.row_splits[example * p.queries + query] : p.splits;
  SplitPartial partials[kSplitsPerLane];
  UNROLLED_FOR (int i = 0; i < kSplitsPerLane; ++i) {
    const int split = (32 * i + lane_index()) / lane_stride;
    if (split >= splits) continue;
    const int result_example = split_example(p, example, split);
    const int64 index = head_offset(p, result_example, head, p.queries) + query;
    const auto [x, y, z, w] =
        *reinterpret_cast<const float4*>(row_pointer(p.output, result_example, head, query) + column);
    partials[i] = {p.row_max[index], p.row_sum[index], Options::kMaxLogit ? p.max_logit[index] : 0, {x, y, z, w}};
    if constexpr (Options::kOutputRemainder) {
      partials[i].remainder =
          *reinterpret_cast<const uint2*>(row_pointer(p.output_remainder, result_example, head, query) + column);
    }
  }
  // These loops count, since with range-based ones NVRTC may keep `partials` in local memory.
  auto max_over_splits = [&](auto field) {
    float x = -kInfinity;
    UNROLLED_FOR (int i = 0; i < kSplitsPerLane; ++i) x = fmaxf(x, field(partials[i]));
    return reduce_over_splits(x, lane_stride, [](float a, float b) { return fmaxf(a, b); });
  };
  auto sum_over_splits = [&](auto field) {
    float x = 0;
    UNROLLED_FOR (int i = 0; i < kSplitsPerLane; ++i) x += field(partials[i]);
    return reduce_over_splits(x, lane_stride, [](float a, float b) { return a + b; });
  };

  const float merged_max =
      max_over_splits([](const SplitPartial& partial) { return partial.row_sum == 0 ? -kInfinity : partial.row_max; });
  UNROLLED_FOR (SplitPartial& partial : partials) {
    if (partial.row_sum != 0) partial.row_sum *= __expf(partial.row_max - merged_max);
  }
  const float row_sum = sum_over_splits([](const SplitPartial& partial) { return partial.row_sum; });
  const float inverse = row_sum == 0 ? 0 : __fdividef(1, row_sum);
  float output[4], remainder[4];
  UNROLLED_FOR (int c = 0; c < 4; ++c) {
    output[c] =
        sum_over_splits([&](const SplitPartial& partial) { return partial.row_sum * inverse * partial.output[c]; });
    if constexpr (Options::kOutputRemainder) {
      remainder[c] = rounding_remainder<Element>(output[c]) + sum_over_splits([&](const SplitPartial& partial) {
                       const unsigned pair = c < 2 ? partial.remainder.x : partial.remainder.y;
                       return partial.row_sum * inverse * to_float<BFloat16>(pair >> c % 2 * 16);
                     });
    }
  }
  const float max_logit =
      Options::kMaxLogit ? max_over_splits([](const SplitPartial& partial) { return partial.max_logit; }) : 0;

  if (!writes) return;
  auto write = [&](const auto& destination, const float (&values)[4]) {
    auto* merged = row_pointer(destination, example, head, query) + column;
    store_global_pair(merged, values[0], values[1]);
    store_global_pair(merged + 2, values[2], values[3]);
  };
  write(p.merged_output, output);
  if constexpr (Options::kOutputRemainder) write(p.merged_output_remainder, remainder);
  if (column == 0) {
    p.merged_row_max[row] = merged_max == -kInfinity ? 0 : merged_max;
    p.merged_row_sum[row] = row_sum;
    if constexpr (Options::kMaxLogit) p.merged_max_logit[row] = max_logit;
  }
}

// Merges the share of `chunks` chunks that falls to `warp` out of `warps`. They make up whole rows, of which
// `result_row(i)` gives the i-th one's index in the results.
template <class ResultRow>
DEVICE void merge_chunks(const Parameters& p, unsigned chunks, ResultRow result_row, unsigned chunks_per_warp,
                         unsigned warp, unsigned warps) {
  for (unsigned first = warp * chunks_per_warp; first < chunks; first += warps * chunks_per_warp) {
    const unsigned chunk = min(first + lane_index() % chunks_per_warp, chunks - 1);
    merge_chunk(p, result_row(chunk / kChunksPerRow), chunk % kChunksPerRow * 4, chunks_per_warp,
                first + lane_index() == chunk);
  }
}

// Merges this warp's share of all the rows. kWarpsPerWorkTile warps signal for each of `p.work_tiles`.
template <int kWarpsPerWorkTile>
DEVICE void merge_splits(const Parameters& p, unsigned warp, unsigned warps) {
  const unsigned chunks = p.result_examples * p.heads * p.queries * kChunksPerRow, chunks_per_warp = p.chunks_per_warp;
  if (warp * chunks_per_warp >= chunks) return;
  wait_until_equal(p.splits_written, p.work_tiles * kWarpsPerWorkTile);
  merge_chunks(p, chunks, [](unsigned row) { return row; }, chunks_per_warp, warp, warps);
}

// Like `merge_splits`, for a kernel on the varlen schedule that writes the final results of unsplit examples itself,
// and signals only for the indices that have work. A long prefill then costs the merge nothing.
template <int kWarpsPerWorkTile>
DEVICE void merge_split_examples(const Parameters& p, unsigned warp, unsigned warps) {
  bool has_waited = false;
  for (int first = 0; first < p.examples; first += 32) {
    const int own = min(first + lane_index(), p.examples - 1), own_splits = p.example_splits[own];
    const QueryRows own_rows = QueryRows::for_example(p, own);
    for (unsigned pending = __ballot_sync(kFullWarpMask, own == first + lane_index() && own_splits > 1); pending;
         pending &= pending - 1) {
      auto of_example = [&](int x) -> unsigned { return __shfl_sync(kFullWarpMask, x, __ffs(pending) - 1); };
      const unsigned queries = of_example(own_rows.end), chunks = queries * p.heads * kChunksPerRow;
      const unsigned first_row = of_example(own_rows.example * p.heads * p.queries + own_rows.first);
      // The lanes that share a chunk are the smallest power of two that can hold its splits.
      const unsigned chunks_per_warp = 32 >> (32 - __clz(ceil_div(of_example(own_splits), kSplitsPerLane) - 1));
      const unsigned busy_warps = ceil_div(chunks, chunks_per_warp);
      if (warp < busy_warps && !has_waited) {
        wait_until_equal(p.splits_written, varlen_work_tiles(p) * kWarpsPerWorkTile);
        has_waited = true;
      }
      auto result_row = [&](unsigned i) { return first_row + i / queries * p.queries + i % queries; };
      merge_chunks(p, chunks, result_row, chunks_per_warp, warp, warps);
      warp = (warp + warps - busy_warps % warps) % warps;  // The next example begins with the first warp left over.
    }
  }
}
