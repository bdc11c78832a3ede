// Loads tiles of keys or values from an array, or from a KV cache that may be paged, quantised or stacked by layer.
//
// Elements that are narrower than Element are copied to the start of the 16-byte chunk that they will fill. The thread
// that copied them then widens and scales them in place, so dequantising takes no extra shared memory or barrier.
#pragma once

#include "attention/kv_cache.cuh"
#include "sm80/copy.cuh"

// Loads a `Tile` from a cache whose rows have kWidth elements of type T, and with kScaled one scale each.
template <class Tile, int kWidth, class T, bool kScaled>
class KvCacheLoader {
  using Chunks = ThreadChunks<Tile>;
  static constexpr int kBytes = Chunks::kChunkElements * sizeof(T), kPageSize = Options::Storage::kPageSize;
  static constexpr bool kNeedsNoConversion = kIsSame<T, Element> && !kScaled;

 public:
  // Starts to load `keys`, which are ConsecutiveKeys or GatheredKeys. `cache_example` is the batch index in the cache,
  // which several examples may share. Invalid keys are zero-filled: neither their slots nor their page-table entries
  // are read.
  template <class Tensor, class Scales, class Keys>
  DEVICE void start(const Parameters& p, Tile tile, const Tensor& tensor, const Scales& scales, int example,
                    int cache_example, int head, Keys keys) {
    const int layer = layer_of(p, example);
    const T* rows = row_pointer(tensor, cache_example, head, 0) + layer * tensor.layer;
    if constexpr (kNeedsNoConversion && !kPageSize && kIsSame<Keys, ConsecutiveKeys>) {
      rows += keys.first * tensor.row;
      return async_copy_tile<kWidth>(tile, keys.valid.end - keys.first,
                                     [&](int row) { return rows + row * tensor.row; });
    }

    const Chunks chunks{tile};
    int slot = 0;
    bool is_valid = false;
    chunks.for_each([&](unsigned destination, int row_offset, int column_offset) {
      float& row_scale = row_scales_[row_offset / Chunks::kRowsPerPass];
      if (column_offset == 0) {
        const TileKey key = keys.at(chunks.row + row_offset);
        is_valid = key.is_valid;
        slot = slot_of_key(p, example, key.index, is_valid);
        const float* scale_pointer = row_pointer(scales, cache_example, head, slot) + layer * scales.layer;
        if constexpr (kScaled) row_scale = __uint_as_float(predicated_load<4>(is_valid, scale_pointer));
      }
      const T* source = rows + slot * tensor.row + chunks.column + column_offset;
      const bool should_load =
          is_valid && (column_offset + Tile::kPanelColumns <= kWidth || column_offset + chunks.column < kWidth);
      if constexpr (kBytes <= 16) {
        cp_async<kBytes>(destination, source, should_load);
      } else {  // Elements wider than Element would not fit the chunk, so they are loaded and converted synchronously.
        uint4 words[2] = {};
        if (should_load) {
          words[0] = __ldg(reinterpret_cast<const uint4*>(source));
          words[1] = __ldg(reinterpret_cast<const uint4*>(source) + 1);
        }
        convert_and_store<T, kScaled>(destination, &words[0].x, row_scale);
      }
    });
  }

  // Waits for all threads' copies and converts them. Like `wait_for_tiles`, it is a barrier of the block.
  DEVICE void wait(Tile tile) const {
    if constexpr (kNeedsNoConversion) return wait_for_tiles(tile);
    cp_async_wait_all();
    if constexpr (kBytes <= 16) {
      Chunks{tile}.for_each([&](unsigned address, int row_offset, int) {
        const uint4 words = load_shared_bytes<kBytes>(address);
        convert_and_store<T, kScaled>(address, &words.x, row_scales_[row_offset / Chunks::kRowsPerPass]);
      });
    }
    __syncthreads();
  }

 private:
  float row_scales_[ceil_div(Tile::kRows, Chunks::kRowsPerPass)];  // Optimised away unless kScaled.
};

using KeyElement = decltype(pointee_type(Parameters{}.key.data));
using ValueElement = decltype(pointee_type(Parameters{}.value.data));

template <class Tile>
using KeyLoader = KvCacheLoader<Tile, Options::kHeadDim, KeyElement, Options::Storage::kKeyScales>;
template <class Tile>
using ValueLoader = KvCacheLoader<Tile, Options::kValueDim, ValueElement, Options::Storage::kValueScales>;

// Whether the values are the keys' first columns (MLA), and so need no loads of their own.
constexpr bool kLatent = Options::Storage::kLatent || Options::kValuesInKeys;
