// Where a KV cache holds a key, and how its elements become Element. See jax_attn/_problem/storage.py for the formats.
#pragma once

#include "attention/mask.cuh"
#include "ptx/float8.cuh"

DEVICE int layer_of(const Parameters& p, int example) { return Options::Storage::kLayers ? p.layers[example] : 0; }

// The keys whose slots and page-table entries may be used. Pages before the first query's window may have been freed.
DEVICE Range valid_keys_of(const Mask& mask) {
  return {Options::Storage::kPageSize ? mask.keys_seen_by({0, 1}).begin : 0, mask.key_length};
}

// The key in one row of a tile. Nothing may be read for one that is not valid.
struct TileKey {
  unsigned index;
  bool is_valid;
};

// The keys of a tile that begins with key `first`. Only those in `valid`, which must not be empty, exist.
struct ConsecutiveKeys {
  int first;
  Range valid;

  DEVICE TileKey at(int row) const {
    const unsigned key = first + row;
    return {key, key - valid.begin < unsigned(valid.end) - valid.begin};  // One comparison checks both ends.
  }
};

// A key's row in the cache. The page table is read only if `should_load`.
DEVICE int slot_of_key(const Parameters& p, int example, unsigned key, bool should_load) {
  constexpr int kPageSize = Options::Storage::kPageSize ? Options::Storage::kPageSize : 1;
  if constexpr (Options::Storage::kPageSize == 0) return key;
  const int* entries = p.page_table + int64(example) * (p.keys / kPageSize);
  return predicated_load<4>(should_load, entries + key / kPageSize) * kPageSize + key % kPageSize;
}

// Converts element i of a packed array of T to float.
template <class T>
DEVICE float element_at(const unsigned* words, int i) {
  const unsigned word = words[i * sizeof(T) / 4];
  if constexpr (kIsSame<T, signed char>) {
    // Puts byte + 128 in the low mantissa bits of the float 2^23, and subtracts both again.
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4B000000, 0x7650 + i % 4)) - (0x1p23f + 128);
  } else if constexpr (kIsSame<T, Float8>) {
    return float8_to_float(word, i % 4);
  } else {
    return to_float<T>(word >> i * sizeof(T) % 4 * 8);
  }
}

// Converts packed elements of type T to fill one 16-byte chunk of shared memory. With kScaled it also scales them.
template <class T, bool kScaled>
DEVICE void convert_and_store(unsigned destination, const unsigned* words, float row_scale) {
  auto value = [&](int i) { return kScaled ? element_at<T>(words, i) * row_scale : element_at<T>(words, i); };
  auto word = [&](int i) {
    if constexpr (kIsSame<Element, float>) {
      return round_to_tf32(__float_as_uint(value(i)));
    } else {
      return pack_pair<Element>(value(2 * i), value(2 * i + 1));
    }
  };
  store_shared(destination, {word(0), word(1), word(2), word(3)});
}
