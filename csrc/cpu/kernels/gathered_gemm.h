// The matrix products of sparse attention, in which one matrix is rows from all over the keys, the values or their
// gradients.
//
// Those rows serve only one query's heads, which are too few to repay packing them. So they are used where they lie.
// No hardware prefetcher can guess them, and a burst of prefetches would stall the core, so each step of an inner loop
// prefetches a cache line or two of the rows that come later.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/prefetch.h"

namespace jax_attn::cpu {
namespace {

// Every microkernel here has this many rows of two vectors in its accumulators, which is half of the registers.
constexpr int kGatheredRows = kRegisters / 4;

// Points at one tile of keys or values, and at the tile after it.
class GatheredTile {
 public:
  const DType dtype;
  const Index width;

  GatheredTile(const TensorView& source, Scratch& scratch)
      : dtype(source.dtype), width(source.width), zeros_(scratch.allocate<std::byte>(width * bytes_of(dtype))) {
    std::memset(zeros_, 0, width * bytes_of(dtype));
  }

  // Moves on to the next tile, and makes these `count` rows the one after that.
  void push(RowView rows, Index count) {
    count_ = std::exchange(next_count_, count);
    const std::byte** pointers = pointers_[current_];
    current_ = !current_;
    for (Index i = 0; i < count; ++i) pointers[i] = rows.data + rows.slots[i] * rows.stride;
    std::fill(pointers + count, pointers + kTile, zeros_);
  }

  Index count() const { return count_; }
  // Both are filled up to kTile with rows of zeros.
  const std::byte* const* rows() const { return pointers_[current_]; }
  const std::byte* const* next_rows() const { return pointers_[!current_]; }

 private:
  std::byte* const zeros_;
  const std::byte* pointers_[2][kTile];
  Index count_ = 0, next_count_ = 0;
  bool current_ = false;
};

// A vector with the two words at `from` in each pair of lanes.
ALWAYS_INLINE Vec splat_pair(const std::byte* from) {
  using Pairs = std::uint64_t __attribute__((vector_size(sizeof(Vec))));
  return Vec(Pairs{} + load<std::uint64_t>(from));
}

// The left operand of `multiply`, which computes dot products with gathered rows: Q in Q K^T, or dO in dO V^T.
//
// A vector has two consecutive words from each of kLanes / 2 rows, and is multiplied by those two words of one key.
// With one word from each of kLanes rows, every multiply-add would need a load of its own.
class InterleavedRows {
 public:
  InterleavedRows(Index width, Scratch& scratch)
      : pairs_(ceil_div(words_for(width), 2)),
        data_(scratch.allocate(kTile * 2 * pairs_)),
        buffer_(Panel::allocate(scratch, kTile, 2 * pairs_)),
        by_key_(scratch.allocate(kTile * kTile)) {}

  void pack(RowView from, Index rows) {
    rows_ = rows;
    pack_lhs(buffer_, from, rows);
    clear(buffer_.from(rows), round_up(rows, kLanes) - rows);
    for (Index first = 0; first < rows; first += kLanes) {
      float* to = data_ + first * 2 * pairs_;
      for (Index pair = 0; pair < pairs_; ++pair) {
        UNROLLED for (int i = 0; i < kLanes; ++i, to += 2) std::memcpy(to, buffer_[first + i] + 2 * pair, 8);
      }
    }
  }

  // result[i][j] = scale * row i . keys[j]. It writes whole vectors of rows and of keys. A product's bits do not depend
  // on where in the tile its key is.
  void multiply(Panel result, const GatheredTile& keys, float scale) const {
    const Index element_bytes = bytes_of(keys.dtype);
    const bool are_words = element_bytes * kElementsPerWord == 4 && keys.width % (2 * kElementsPerWord) == 0;
    for (Index key = 0; key < round_up(keys.count(), kLanes); key += kGatheredRows) {
      const std::byte* converted[kGatheredRows];
      if (!are_words) convert(keys, key, converted);
      for (Index first = 0; first < rows_; first += kLanes) {
        (rows_ - first > kLanes / 2 ? microkernel<2> : microkernel<1>)(by_key_ + first * kTile + key * kLanes,
                                                                       data_ + first * 2 * pairs_,
                                                                       are_words ? keys.rows() + key : converted,
                                                                       pairs_, keys.next_rows() + key,
                                                                       2 * kElementsPerWord * element_bytes);
      }
    }
    for (Index first = 0; first < rows_; first += kLanes) {
      for (Index key = 0; key < keys.count(); key += kLanes) {
        Vec block[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = load(by_key_ + first * kTile + (key + i) * kLanes);
        transpose(block);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(result[first + row_in_lane(i)] + key, block[i] * scale);
      }
    }
  }

 private:
  // The order in which `unzip_quads` leaves the rows.
  static constexpr int row_in_lane(int lane) { return (lane & 2 ? kLanes / 2 : 0) + lane / 4 * 2 + lane % 2; }

  // Writes a vector for each of kGatheredRows keys, with its products with kVectors * kLanes / 2 rows. A pair of words
  // stands for `pair_bytes` of the rows that are `ahead`.
  template <int kVectors>
  static void microkernel(float* by_key, const float* lhs, const std::byte* const* keys, Index pairs,
                          const std::byte* const* ahead, Index pair_bytes) {
    const std::byte* key[kGatheredRows];
    UNROLLED for (int k = 0; k < kGatheredRows; ++k) key[k] = keys[k];
    Vec sums[kGatheredRows][2] = {};
    for (Index pair = 0; pair < pairs; ++pair, lhs += 2 * kLanes) {
      prefetch<Cache::kL1>(ahead[pair & (kGatheredRows - 1)], pair * pair_bytes);
      Vec rows[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) rows[v] = load(lhs + v * kLanes);
      UNROLLED for (int k = 0; k < kGatheredRows; ++k) {
        const Vec words = splat_pair(key[k] + pair * 8);
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[k][v] = multiply_add(words, rows[v], sums[k][v]);
      }
    }
    UNROLLED for (int k = 0; k < kGatheredRows; ++k) {
      const auto [even, odd] = unzip_quads(sums[k][0], sums[k][1]);
      store(by_key + k * kLanes, even + odd);
    }
  }

  // Converts kGatheredRows keys to words, padded with zeros.
  void convert(const GatheredTile& keys, Index first, const std::byte** converted) const {
    dispatch_operand_dtype(keys.dtype, [&, width = keys.width, buffer = buffer_]<typename Element>(Element) {
      const std::byte* const* rows = keys.rows() + first;
      for_each_vector<kLanes * kElementsPerWord>(
          kGatheredRows, width, [=](Index i, Index d, Index remaining) INLINE_LAMBDA {
            store(buffer[i] + d / kElementsPerWord,
                  load_words(reinterpret_cast<const Element*>(rows[i]) + d, 0, remaining));
          });
    });
    for (int i = 0; i < kGatheredRows; ++i) converted[i] = reinterpret_cast<const std::byte*>(buffer_[i]);
  }

  const Index pairs_;
  float* const data_;  // [vector of rows][pair of words][row][word]
  const Panel buffer_;
  float* const by_key_;  // The products, as [vector of rows][key][row].
  Index rows_ = 0;
};

// Which byte of the next tile's rows to prefetch, while reading `byte` of this tile's. The same columns of all rows
// share a few sets of the L1 cache, and narrow vectors read them many times over. So there the prefetches stay one
// cache line behind, where they evict only what is finished. On Zen 3 that saves up to a fifth of the time.
ALWAYS_INLINE Index byte_to_prefetch(Index byte, Index row_bytes) {
  if (kLanes == 16 || row_bytes <= kCacheLineBytes) return byte;
  return (byte < kCacheLineBytes ? byte + row_bytes : byte) - kCacheLineBytes;
}

// Computes kRows rows and two vectors of columns of `add_weighted_rows`, from element `d` on, with `remaining` left.
template <int kRows, typename Element>
ALWAYS_INLINE void weighted_rows_microkernel(Panel result, const float* row_scale, Panel weights,
                                             const GatheredTile& values, Index d, Index remaining) {
  const std::byte *const *rows = values.rows(), *const *ahead = values.next_rows();
  const Index byte = d * sizeof(Element);
  const auto row = [=](Index i) INLINE_LAMBDA { return reinterpret_cast<const Element*>(rows[i] + byte); };
  Vec sums[kRows][2] = {};
  for (Index word = 0, words = words_for(values.count()); word < words; ++word) {
#ifdef JAX_ATTN_BF16_DOT
    prefetch<Cache::kL1>(ahead[2 * word], byte), prefetch<Cache::kL1>(ahead[2 * word + 1], byte);
    const auto columns =
        zip_quads(load_words(row(2 * word), 0, remaining), load_words(row(2 * word + 1), 0, remaining));
#else
    for (Index line = 0; line < 2 * kLanes * Index{sizeof(Element)}; line += kCacheLineBytes)
      prefetch<Cache::kL1>(ahead[word], byte_to_prefetch(byte, values.width * sizeof(Element)) + line);
    const Vec columns[] = {load_words(row(word), 0, remaining),
                           remaining > kLanes ? load_words(row(word), kLanes, remaining) : Vec{}};
#endif
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const Vec weight = splat(weights.data[r * kTile + word]);
      UNROLLED for (int v = 0; v < 2; ++v) sums[r][v] = multiply_add(weight, columns[v], sums[r][v]);
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
#ifdef JAX_ATTN_BF16_DOT
    const auto sum = restore_order(sums[r][0], sums[r][1]);
#else
    const auto& sum = sums[r];
#endif
    float* const to = result[r] + d;
    store(to, load(to) * row_scale[r] + sum[0]);
    if (remaining > kLanes) store(to + kLanes, load(to + kLanes) * row_scale[r] + sum[1]);
  }
}

template <int kRows, typename Element>
__attribute__((noinline)) void add_weighted_rows_in_blocks(Panel result, const float* row_scale, Panel weights,
                                                           Index rows, const GatheredTile& values) {
  for (Index d = 0; d < values.width; d += 2 * kLanes) {
    for (Index row = 0; row < rows; row += kRows) {
      const auto multiply = [&](Index remaining) INLINE_LAMBDA {
        weighted_rows_microkernel<kRows, Element>(result.from(row), row_scale + row, weights.from(row), values, d,
                                                  remaining);
      };
      d + 2 * kLanes <= values.width ? multiply(2 * kLanes) : multiply(values.width - d);
    }
  }
}

// result[i] = row_scale[i] * result[i] + the sum over j of weights[i][j] * values[j]: P V, or dS K. The weights are a
// tile from `pack_along_keys`. The rows are rounded up to kGatheredRows.
void add_weighted_rows(Panel result, const float* row_scale, Panel weights, Index rows, const GatheredTile& values) {
  dispatch_operand_dtype(values.dtype, [&]<typename Element>(Element) {
    (rows > kGatheredRows / 2
         ? add_weighted_rows_in_blocks<kGatheredRows, Element>
         : add_weighted_rows_in_blocks<kGatheredRows / 2, Element>)(result, row_scale, weights, rows, values);
  });
}

// `add_to_rows` takes this many rows at a time, and prefetches those that come so many later.
constexpr int kScatteredRows = 4, kScatterLookAhead = 32;

// Writes the addresses of `count` rows for `add_to_rows`, filled up with a `spare_row`. Returns where the next go.
float** list_rows(float** addresses, RowView rows, Index count, float* spare_row) {
  for (Index j = 0; j < round_up(count, kScatteredRows); ++j) *addresses++ = j < count ? rows.row<float>(j) : spare_row;
  return addresses;
}

template <int kVectors>
ALWAYS_INLINE void scatter_microkernel(float* const* rows, Index d, Panel weights, Panel rhs, Index words,
                                       float scale) {
  Vec sums[kScatteredRows][kVectors] = {};
  for (Index word = 0; word < words; ++word) {
    Vec columns[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(rhs[word] + d + v * kLanes);
    UNROLLED for (int r = 0; r < kScatteredRows; ++r) {
      const Vec weight = splat(weights[word][r]);
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(weight, columns[v], sums[r][v]);
    }
  }
  UNROLLED for (int r = 0; r < kScatteredRows; ++r) {
    float *const to = rows[r] + d, *const ahead = rows[r + kScatterLookAhead] + d;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      if (v * sizeof(Vec) % kCacheLineBytes == 0) prefetch<Cache::kL1>(ahead, v * sizeof(Vec));
      store(to + v * kLanes, sums[r][v] * scale + load(to + v * kLanes));
    }
  }
}

// rows[j] += scale * the sum over i of weights[i][j] * rhs[i]: P^T dO, or dS^T Q. The operands come from
// `pack_along_queries` and `pack_rhs`. It adds to one row after the other, so a row may come more than once. `count` is
// rounded up to kScatteredRows, and `width` to whole vectors.
void add_to_rows(float* const* rows, Index count, Index width, Panel weights, Panel rhs, Index depth, float scale) {
  constexpr int kVectors = 2 * kGatheredRows / kScatteredRows;
  for (Index j = 0; j < count; j += kScatteredRows) {
    Index d = 0;
    for (; d + kVectors * kLanes <= width; d += kVectors * kLanes)
      scatter_microkernel<kVectors>(rows + j, d, weights.from(0, j), rhs, words_for(depth), scale);
    for (; d < width; d += kLanes)
      scatter_microkernel<1>(rows + j, d, weights.from(0, j), rhs, words_for(depth), scale);
  }
}

}  // namespace
}  // namespace jax_attn::cpu
