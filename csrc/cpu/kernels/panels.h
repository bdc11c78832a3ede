// Panels are the matrices that the kernels compute on, in scratch memory. Here rows move between them and XLA's
// buffers.
//
// An operand of a product is made of 32-bit words. A word is one float32, except in the bfloat16 variants, where it is
// two neighbours along the axis that the product sums over. Each packing below is named for that axis.
#pragma once

#include "cpu/kernels/elements.h"

namespace jax_attn::cpu {
namespace {

static_assert(kTile == 8 * sizeof(Bits), "a row of a tile's mask is one integer");

constexpr Index words_for(Index elements) { return ceil_div(elements, kPerWord); }

// Rows that start on a cache line, and that may be read and written up to a whole vector.
struct Panel {
  float* data;
  Index stride;

  // An odd number of cache lines a row spreads the columns over all of the cache's sets.
  static constexpr Index stride_for(Index width) { return round_up(width, 16) | 16; }
  static Panel take(Scratch& scratch, Index rows, Index width) {
    return {scratch.take(rows * stride_for(width)), stride_for(width)};
  }
  // One column for each key of a tile.
  static Panel take_tile(Scratch& scratch, Index rows = kTile) { return {scratch.take(rows * kTile), kTile}; }

  float* operator[](Index row) const { return data + row * stride; }
  Panel from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
  Rows as_rows(Index width) const { return {reinterpret_cast<std::byte*>(data), DType::kFloat32, width, stride * 4}; }
};

void clear(Panel panel, Index rows) { std::memset(panel.data, 0, rows * panel.stride * sizeof(float)); }

void clear(Rows to, Index rows) {
  for (Index i = 0; i < rows; ++i) std::memset(to.row<std::byte>(i), 0, to.width * bytes_of(to.dtype));
}

// As float32, with zeros up to a whole vector.
void read_rows(Panel to, Rows from, Index rows) {
  with_stored_element(from.dtype, [=]<typename Element>(Element) {
    for (Index i = 0; i < rows; ++i) {
      for (Index d = 0; d < from.width; d += kLanes) store(to[i] + d, read(from.row<Element>(i) + d, from.width - d));
    }
  });
}

// Each row is multiplied by its factor, if there are any. A factor of 0 gives zeros, whatever the row holds.
void write_rows(Rows to, Panel from, Index rows, const float* factors = nullptr) {
  with_element(to.dtype, [=]<typename Element>(Element) {
    for (Index i = 0; i < rows; ++i) {
      const float factor = factors ? factors[i] : 1;
      for (Index d = 0; d < to.width; d += kLanes) {
        write(to.row<Element>(i) + d, factor == 0 ? Vec{} : load(from[i] + d) * factor, to.width - d);
      }
    }
  });
}

// The vector that starts at word `word` of a row.
template <typename Element>
ALWAYS_INLINE Vec read_words(const Element* row, Index word, Index width) {
  if constexpr (kPerWord == 1) return read(row + word, width - word);
  return load_up_to(row + 2 * word, (width - 2 * word) * 2);
}

// [words of features][rows], with zeros up to a whole vector of rows: the right operand of a sum over features.
void pack_transposed(Panel to, Rows from, Index rows) {
  const Index words = words_for(from.width);
  with_stored_element(from.dtype, [=]<typename Element>(Element) {
    for (Index row = 0; row < rows; row += kLanes) {
      for (Index word = 0; word < words; word += kLanes) {
        Vec block[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          block[i] = row + i < rows ? read_words(from.row<Element>(row + i), word, from.width) : Vec{};
        }
        transpose(block);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(to[word + i] + row, block[i]);
      }
    }
  });
}

// How many rows `pack_transposed` writes.
constexpr Index transposed_rows(Index width) { return round_up(words_for(width), kLanes); }

#ifdef JAX_ATTN_PAIRS

// [rows][words of features]: the left operand of a sum over features.
void pack_by_features(Panel to, Rows from, Index rows) {
  for (Index i = 0; i < rows; ++i) {
    for (Index word = 0; word < words_for(from.width); word += kLanes) {
      store(to[i] + word, read_words(from.row<BFloat16>(i), word, from.width));
    }
  }
}

// [words of rows][features]: the right operand of a sum over rows.
void pack_by_rows(Panel to, Rows from, Index rows) {
  for (Index i = 0; i < rows; i += 2) {
    for (Index d = 0; d < from.width; d += kLanes) {
      const Vec second = i + 1 < rows ? read(from.row<BFloat16>(i + 1) + d, from.width - d) : Vec{};
      store(to[i / 2] + d, interleave(read(from.row<BFloat16>(i) + d, from.width - d), second));
    }
  }
}

// A float32 tile as the left operand of a sum over its keys. It is rounded into `spare`.
Panel by_keys(Panel tile, Index rows, Index keys, Panel spare) {
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < keys; j += 2 * kLanes) {
      store(spare[i] + j / 2, concatenate(load(tile[i] + j), load(tile[i] + j + kLanes)));
    }
  }
  return spare;
}

// The same for a sum over its rows.
Panel by_rows(Panel tile, Index rows, Index keys, Panel spare) {
  for (Index i = 0; i < rows; i += 2) {
    for (Index j = 0; j < keys; j += kLanes) {
      store(spare[i / 2] + j, interleave(load(tile[i] + j), i + 1 < rows ? load(tile[i + 1] + j) : Vec{}));
    }
  }
  return spare;
}

#else  // With one element to a word, the axis makes no difference.

void pack_by_features(Panel to, Rows from, Index rows) { read_rows(to, from, rows); }
void pack_by_rows(Panel to, Rows from, Index rows) { read_rows(to, from, rows); }
Panel by_keys(Panel tile, Index, Index, Panel) { return tile; }
Panel by_rows(Panel tile, Index, Index, Panel) { return tile; }

#endif

// Adds each row of a tile that is packed `by_keys` to that row's vector of partial sums in `totals`. With `decay`,
// those are first multiplied by the row's factor.
void add_to_totals(Panel totals, Panel packed, Index rows, Index keys, const float* decay = nullptr) {
  const Index words = words_for(keys), whole = words - words % kLanes;
  for (Index i = 0; i < rows; ++i) {
    Vec sums = load(totals[i]) * (decay ? decay[i] : 1);
    for (Index word = 0; word < whole; word += kLanes) sums = add_elements(load(packed[i] + word), sums);
    if (whole < words) sums = add_elements(load_up_to(packed[i] + whole, (words - whole) * 4), sums);
    store(totals[i], sums);
  }
}

// Adds up the partial sums of each row of `totals`. It reads up to a whole vector of rows.
void write_totals(float* to, Panel totals, Index rows) {
  for (Index first = 0; first < rows; first += kLanes) {
    Vec by_lane[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) by_lane[i] = load(totals[first + i]);
    write(to + first, reduce_each<Reduction::kSum>(by_lane), rows - first);
  }
}

// A tile of rows that is summed over both ways. It is held once if the two packings are the same.
struct BothWays {
  Panel by_features, by_rows;

  static BothWays take(Scratch& scratch, Index width) {
    const Panel first = Panel::take(scratch, kTile, words_for(width));
    return {first, kPerWord == 1 ? first : Panel::take(scratch, words_for(kTile), width)};
  }

  void pack(Rows from, Index rows) const {
    pack_by_features(by_features, from, rows);
    if (kPerWord > 1) pack_by_rows(by_rows, from, rows);
  }
};

}  // namespace
}  // namespace jax_attn::cpu
