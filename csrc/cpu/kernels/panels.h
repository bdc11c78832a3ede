// Panels are the packed matrices, in scratch memory, that the GEMMs read and write. This file packs rows of XLA's
// buffers into panels, and stores results back.
//
// A GEMM operand is made of 32-bit words. A word is one float32, except in the bfloat16 variants, where it is two
// consecutive elements along the contraction axis. So there the packing depends on which axis the GEMM contracts.
#pragma once

#include "cpu/kernels/words.h"

namespace jax_attn::cpu {
namespace {

static_assert(kTile == 8 * sizeof(BitMask), "a row of a tile's mask is one integer");

// A row-major matrix. Each row starts on a cache line, and is padded so that whole vectors can be read and written.
struct Panel {
  float* data;
  Index stride;

  // A stride of an odd number of cache lines spreads each column over all cache sets.
  static constexpr Index stride_for(Index width) { return round_up(width, 16) | 16; }
  static Panel allocate(Scratch& scratch, Index rows, Index width) {
    return {scratch.allocate(rows * stride_for(width)), stride_for(width)};
  }
  // Allocates a panel with one column for each key of a tile.
  static Panel allocate_tile(Scratch& scratch, Index rows = kTile) { return {scratch.allocate(rows * kTile), kTile}; }

  float* operator[](Index row) const { return data + row * stride; }
  Panel from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
  RowView as_rows(Index width) const {
    return {reinterpret_cast<std::byte*>(data), DType::kFloat32, width, stride * 4};
  }
};

void clear(Panel panel, Index rows) { std::memset(panel.data, 0, rows * panel.stride * sizeof(float)); }

void clear(RowView to, Index rows) {
  for (Index i = 0; i < rows; ++i) std::memset(to.row<std::byte>(i), 0, to.width * bytes_of(to.dtype));
}

// Calls `body(i, d, remaining)` for each vector of each row, where `remaining` is the number of elements from `d` on,
// or any number that is at least the vector's. The rows are the inner loop, so that short ones cost few branches.
template <Index kElements = kLanes, typename Body>
ALWAYS_INLINE void for_each_vector(Index rows, Index width, Body body) {
  Index d = 0;
  for (; d + 2 * kElements <= width; d += 2 * kElements) {
    for (Index i = 0; i < rows; ++i) body(i, d, kElements), body(i, d + kElements, kElements);
  }
  for (; d < width; d += kElements) {
    for (Index i = 0; i < rows; ++i) body(i, d, width - d);
  }
}

// Loads rows as float32, padded with zeros to a whole vector.
void load_rows(Panel to, RowView from, Index rows) {
  dispatch_cache_dtype(from.dtype, [=]<typename Element>(Element) {
    for_each_vector(rows, from.width, [=](Index i, Index d, Index remaining) INLINE_LAMBDA {
      store(to[i] + d, load_as_float(from.row<Element>(i) + d, remaining));
    });
  });
}

// Stores rows in the dtype of `to`, each times its factor if `factors` is given. A factor of 0 gives zeros, even for
// NaN.
void store_rows(RowView to, Panel from, Index rows, const float* factors = nullptr) {
  dispatch_dtype(to.dtype, [=]<typename Element>(Element) {
    for_each_vector(rows, to.width, [=](Index i, Index d, Index remaining) INLINE_LAMBDA {
      const Vec x = load(from[i] + d);
      store_from_float(to.row<Element>(i) + d, !factors ? x : factors[i] == 0 ? Vec{} : x * factors[i], remaining);
    });
  });
}

// Packs into [head dim words][rows], padded with zeros to a whole vector of rows. This is the right operand of a GEMM
// that contracts the head dim, such as K^T in Q K^T.
void pack_rhs_transposed(Panel to, RowView from, Index rows) {
  const Index words = words_for(from.width), whole_words = from.width / kElementsPerWord;
  dispatch_operand_dtype(from.dtype, [=]<typename Element>(Element) {
    for (Index first = 0; first < rows; first += kLanes) {
      for (Index word = 0; word < words; word += kLanes) {
        Vec block[kLanes];
        if (first + kLanes <= rows && word + kLanes <= whole_words) {
          UNROLLED for (int i = 0; i < kLanes; ++i) block[i] =
              load_words(from.row<Element>(first + i) + word * kElementsPerWord, 0, kLanes * kElementsPerWord);
        } else {
          UNROLLED for (int i = 0; i < kLanes; ++i) block[i] =
              first + i < rows ? load_words(from.row<Element>(first + i), word, from.width) : Vec{};
        }
        transpose(block);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(to[word + i] + first, block[i]);
      }
    }
  });
}

// The number of panel rows that `pack_rhs_transposed` writes for a head dim of `width`.
constexpr Index transposed_rows(Index width) { return round_up(words_for(width), kLanes); }

#ifdef JAX_ATTN_BF16_DOT

// Packs into [rows][head dim words]: the left operand of a GEMM that contracts the head dim, such as Q in Q K^T.
void pack_lhs(Panel to, RowView from, Index rows) {
  for_each_vector<2 * kLanes>(rows, from.width, [=](Index i, Index d, Index remaining) INLINE_LAMBDA {
    store(to[i] + d / 2, load_words(from.row<BFloat16>(i) + d, 0, remaining));
  });
}

// Packs into [row words][head dim]: the right operand of a GEMM that contracts the rows, such as V in P V.
void pack_rhs(Panel to, RowView from, Index rows) {
  dispatch_operand_dtype(from.dtype, [=]<typename Element>(Element) {
    for_each_vector<2 * kLanes>(words_for(rows), from.width, [=](Index pair, Index d, Index remaining) INLINE_LAMBDA {
      const auto row = [=](Index i) INLINE_LAMBDA { return load_words(from.row<Element>(i) + d, 0, remaining); };
      const auto [low, high] = zip_halves(row(2 * pair), 2 * pair + 1 < rows ? row(2 * pair + 1) : Vec{});
      store(to[pair] + d, low);
      if (remaining > kLanes) store(to[pair] + d + kLanes, high);
    });
  });
}

// Rounds a float32 tile into `buffer`, as the left operand of a GEMM that contracts the keys, such as P in P V.
Panel pack_along_keys(Panel tile, Index rows, Index keys, Panel buffer) {
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < keys; j += 2 * kLanes) {
      store(buffer[i] + j / 2, concatenate(load(tile[i] + j), load(tile[i] + j + kLanes)));
    }
  }
  return buffer;
}

// Rounds a float32 tile into `buffer`, as the left operand of a GEMM that contracts the queries, such as P in P^T dO.
Panel pack_along_queries(Panel tile, Index rows, Index keys, Panel buffer) {
  for (Index i = 0; i < rows; i += 2) {
    for (Index j = 0; j < keys; j += kLanes) {
      store(buffer[i / 2] + j, interleave(load(tile[i] + j), i + 1 < rows ? load(tile[i + 1] + j) : Vec{}));
    }
  }
  return buffer;
}

#else  // With one element in a word, the packing does not depend on the contraction axis.

void pack_lhs(Panel to, RowView from, Index rows) { load_rows(to, from, rows); }
void pack_rhs(Panel to, RowView from, Index rows) { load_rows(to, from, rows); }
Panel pack_along_keys(Panel tile, Index, Index, Panel) { return tile; }
Panel pack_along_queries(Panel tile, Index, Index, Panel) { return tile; }

#endif

// Adds each row of a tile from `pack_along_keys` to that row's vector in `partial_sums`. If `row_scale` is given, the
// old partial sums are first multiplied by it.
void add_to_row_sums(Panel partial_sums, Panel packed, Index rows, Index keys, const float* row_scale = nullptr) {
  const Index words = words_for(keys), full_words = words - words % kLanes;
  for (Index i = 0; i < rows; ++i) {
    Vec sums = load(partial_sums[i]) * (row_scale ? row_scale[i] : 1);
    for (Index word = 0; word < full_words; word += kLanes) sums = add_elements(load(packed[i] + word), sums);
    if (full_words < words) sums = add_elements(load_partial(packed[i] + full_words, (words - full_words) * 4), sums);
    store(partial_sums[i], sums);
  }
}

// Reduces each row's vector of partial sums to one number. It reads the number of rows rounded up to kLanes.
void write_row_sums(float* to, Panel partial_sums, Index rows) {
  for (Index first = 0; first < rows; first += kLanes) {
    Vec by_lane[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = load(partial_sums[first + i]);
    store_from_float(to + first, reduce_rows<Reduction::kSum>(by_lane), rows - first);
  }
}

// A tile of Q or dO, packed both as a left and as a right operand. In the float32 variants the two are the same panel.
struct PackedRows {
  Panel lhs, rhs;

  static PackedRows allocate(Scratch& scratch, Index width) {
    const Panel first = Panel::allocate(scratch, kTile, words_for(width));
    return {first, kElementsPerWord == 1 ? first : Panel::allocate(scratch, words_for(kTile), width)};
  }

  void pack(RowView from, Index rows) const {
    pack_lhs(lhs, from, rows);
    if (kElementsPerWord > 1) pack_rhs(rhs, from, rows);
  }
};

}  // namespace
}  // namespace jax_attn::cpu
