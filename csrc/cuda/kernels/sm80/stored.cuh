// Copies of keys or values to shared memory, from a cache as it is stored: see jax_attn/_problem/storage.py.
//
// Narrower elements land at the start of the 16-byte chunk that they will fill, and the thread that copied them widens
// them there, with their scale. So they take no more shared memory, and no more barriers.
#pragma once

#include "sm80/copy.cuh"

// Element i of some words.
template <class T>
DEVICE float element_at(const unsigned* words, int i) {
  const unsigned bits = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
  if constexpr (kSame<T, signed char>) {
    // Biased by 128, the byte becomes the last bits of a float's mantissa.
    return __uint_as_float(0x4B000000 | (bits & 0xFF) ^ 0x80) - (0x1p23f + 128);
  } else if constexpr (kSame<T, Float8>) {
    // Moved into a float16, it is a 256th of itself. NaN's seven ones carry into the exponent's top bit.
    const unsigned size = (bits & 0x7F) << 7;
    return 256 * to_float<Float16>((bits & 0x80) << 8 | size | (size + 0x80) & 0x4000);
  } else {
    return to_float<T>(bits);
  }
}

// For a `Tile` whose rows have kWidth elements of type T in the cache, and perhaps a scale each.
template <class Tile, int kWidth, class T, bool kScaled>
class StoredCopy {
  using Chunks = OwnChunks<Tile>;
  static constexpr int kBytes = Chunks::kChunk * sizeof(T), kPageSize = Options::Storage::kPageSize;
  static constexpr bool kIsPlain = kSame<T, Element> && !kScaled;

 public:
  // `own_example` is that of the array, which several of the call's may share. Keys outside `live` become zeros, and
  // neither their slots nor their entries of the page table are read. It is not empty.
  template <class Tensor, class Scales>
  DEVICE void start(const Parameters& p, Tile tile, const Tensor& tensor, const Scales& scales, int example,
                    int own_example, int head, int first_key, Range live) {
    const int layer = Options::Storage::kLayers ? p.layers[example] : 0;
    const T* rows = row_of(tensor, own_example, head, 0) + layer * tensor.layer;
    if constexpr (kIsPlain && !kPageSize) {
      rows += first_key * tensor.row;
      return start_copy<kWidth>(tile, live.end - first_key, [&](int row) { return rows + row * tensor.row; });
    }

    const Chunks own{tile};
    int slot = 0;
    own.for_each([&](unsigned to, int down, int across) {
      const unsigned key = first_key + own.row + down;
      float& factor = factors_[down / Chunks::kRowsPerPass];
      const bool is_live = key - live.begin < unsigned(live.end) - live.begin;  // Both ends in one comparison.
      if (across == 0) {
        slot = slot_of_key(p, example, key, is_live);
        const float* scale = row_of(scales, own_example, head, slot) + layer * scales.layer;
        if constexpr (kScaled) factor = __uint_as_float(load_if<4>(is_live, scale));
      }
      const T* from = rows + slot * tensor.row + own.column + across;
      const bool wanted = is_live && (across + Tile::kPanelColumns <= kWidth || across + own.column < kWidth);
      if constexpr (kBytes <= 16) {
        copy_async<kBytes>(to, from, wanted);
      } else {  // Wider ones would not fit, so they are narrowed at once.
        uint4 words[2] = {};
        if (wanted)
          words[0] = __ldg(reinterpret_cast<const uint4*>(from)),
          words[1] = __ldg(reinterpret_cast<const uint4*>(from) + 1);
        convert(to, &words[0].x, factor);
      }
    });
  }

  // As `finish_copies`.
  DEVICE void finish(Tile tile) const {
    if constexpr (kIsPlain) return finish_copies(tile);
    wait_for_own_copies();
    if constexpr (kBytes <= 16) {
      Chunks{tile}.for_each([&](unsigned address, int down, int) {
        const uint4 words = load_shared_bytes<kBytes>(address);
        convert(address, &words.x, factors_[down / Chunks::kRowsPerPass]);
      });
    }
    __syncthreads();
  }

 private:
  static DEVICE int slot_of_key(const Parameters& p, int example, unsigned key, bool wanted) {
    if constexpr (kPageSize == 0) {
      return key;
    } else {
      const int* entries = p.page_table + int64(example) * (p.keys / kPageSize);
      return load_if<4>(wanted, entries + key / kPageSize) * kPageSize + key % kPageSize;
    }
  }

  static DEVICE void convert(unsigned to, const unsigned* words, float factor) {
    auto value = [&](int i) { return kScaled ? element_at<T>(words, i) * factor : element_at<T>(words, i); };
    auto word = [&](int i) {
      if constexpr (kSame<Element, float>) {
        return round_to_tf32(__float_as_uint(value(i)));
      } else {
        return pack<Element>(value(2 * i), value(2 * i + 1));
      }
    };
    store_shared(to, {word(0), word(1), word(2), word(3)});
  }

  float factors_[ceil_div(Tile::kRows, Chunks::kRowsPerPass)];  // They take no registers unless kScaled.
};
