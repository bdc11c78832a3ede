// Selects the best keys of one query from its scores, which arrive a tile at a time and in the order of the keys.
//
// Only a score above a running threshold becomes a candidate. When there are twice as many candidates as are wanted,
// the threshold rises and about half are dropped. So a score costs a constant time on average, in whatever order the
// scores come, and most cost one lane of a comparison. The result is exact, whenever and however far it was pruned.
#pragma once

#include "cpu/kernels/masks.h"

namespace jax_attn::cpu {
namespace {

// A *rank* is an integer that orders as its score does. All NaN have one rank, above that of infinity, and so have the
// two zeros.
using Rank = std::int32_t;
constexpr Rank kRankOfNaN = 0x7FC00000, kRankOfMinusInfinity = -0x7F800001, kNoRank = INT32_MIN;

// Turns a float's bits into its rank, and back.
template <typename Bits>
ALWAYS_INLINE Bits flip_if_negative(Bits bits) {
  return bits ^ (bits >> 31 & INT32_MAX);
}

ALWAYS_INLINE Ints ranks_of(Vec scores) {
  return scores != scores ? Ints{} + kRankOfNaN : scores == 0 ? Ints{} : flip_if_negative(Ints(scores));
}

ALWAYS_INLINE BitMask lanes_from(Ints ranks, Rank least) { return lanes_in_range(ranks, least, INT32_MAX); }

ALWAYS_INLINE Rank largest_lane(Ints ranks) {
  Rank largest = ranks[0];
  UNROLLED for (int i = 1; i < kLanes; ++i) largest = std::max<Rank>(largest, ranks[i]);
  return largest;
}

// Stores the chosen `lanes` side by side. It may write a whole vector.
ALWAYS_INLINE void store_compressed(std::int32_t* to, Ints x, BitMask lanes) {
#ifdef JAX_ATTN_AVX512
  store(to, _mm512_maskz_compress_epi32(__mmask16(lanes), __m512i(x)));
#else
  UNROLLED for (int i = 0; i < kLanes; ++i)* to = x[i], to += lanes >> i & 1;
#endif
}

// What is wanted: the `count` best of the blocks of `block_size` keys.
struct SelectionSize {
  Index count, block_size;
  Index limit;  // With this many candidates, a selection is pruned.

  SelectionSize(Index count, Index block_size, Index keys)
      : count(count), block_size(block_size), limit(std::min(2 * count + 8, ceil_div(keys, block_size) + 1)) {}

  Index capacity() const { return limit + kTile + kLanes; }
  Index words() const { return 2 * capacity(); }
};

class Selection {
 public:
  // `storage` has `wanted.words()` integers.
  Selection(const SelectionSize& wanted, std::int32_t* storage)
      : wanted_(&wanted), ranks_(storage), keys_(storage + wanted.capacity()) {}

  // Offers the `visible` ones among a tile's scores. Their keys must lie after all that were offered before.
  ALWAYS_INLINE void offer(const Vec (&scores)[kTile / kLanes], BitMask visible, Index first_key) {
    Rank ranks[kTile];
    BitMask better = 0;
    UNROLLED for (int j = 0; j < kTile; j += kLanes) {
      const Ints each = ranks_of(scores[j / kLanes]);
      store(ranks + j, each);
      better |= lanes_from(each, threshold_ + 1) << j;
    }
    if ((better &= visible) == 0) return;
    wanted_->block_size == 1 ? add_keys(ranks, better, first_key) : add_blocks(ranks, better, first_key);
    if (size_ >= wanted_->limit) prune();
  }

  // Takes in a selection among later blocks.
  void merge(const Selection& later) {
    for (Index first = 0; first < later.size_; first += kLanes) {
      const Ints ranks = load<Ints>(later.ranks_ + first);
      const BitMask better = lanes_from(ranks, threshold_ + 1) & bits_below(later.size_ - first);
      size_ = write(size_, ranks, load<Ints>(later.keys_ + first), better);
      if (size_ >= wanted_->limit) prune();
    }
  }

  // Drops the worst candidates, until few more than `count` are left.
  void prune() {
    const Index count = wanted_->count, most = count + count / 8;
    if (size_ <= most) return;
    // Bisection. At least `count` ranks are `low` or more, and fewer are `high` or more.
    Index low = threshold_, high = Index{pad_and_find_largest()} + 1, from_low = size_, from_high = 0;
    while (from_low > most && high - low > 1) {
      const Index middle = (low + high) >> 1, from_middle = count_from(middle);
      if (from_middle >= count) {
        low = middle, from_low = from_middle;
      } else {
        high = middle, from_high = from_middle;
      }
    }
    if (from_low > most) {  // Many have the rank `low`, and the first of them win.
      for (Index i = 0, room = count - from_high; i < size_; ++i) {
        if (ranks_[i] == low && --room < 0) ranks_[i] = kNoRank;
      }
    }
    Index kept = 0;
    for (Index first = 0, size = size_; first < size; first += kLanes) {
      const Ints ranks = load<Ints>(ranks_ + first);
      kept = write(kept, ranks, load<Ints>(keys_ + first), lanes_from(ranks, low));
    }
    size_ = kept, threshold_ = low;
  }

  // Writes the `count` results, best first. `buffer` has room for twice `capacity()` numbers.
  void finish(std::int32_t* keys, float* scores, std::uint64_t* buffer) {
    prune();
    const Rank best = pad_and_find_largest();
    std::uint32_t all_gaps = 0;
    for (Index i = 0; i < size_; ++i) {
      const std::uint32_t gap = std::uint32_t(best) - ranks_[i];
      buffer[i] = std::uint64_t{gap} << 32 | std::uint32_t(keys_[i]);
      all_gaps |= gap;
    }
    const std::uint64_t* sorted = sort_by_upper_half(buffer, buffer + size_, size_, std::bit_width(all_gaps));
    const Index count = wanted_->count, found = std::min(size_, count);
    for (Index i = 0; i < found; ++i) {
      keys[i] = std::int32_t(sorted[i]);
      scores[i] = std::bit_cast<float>(flip_if_negative(Rank(best - (sorted[i] >> 32))));
    }
    std::fill(keys + found, keys + count, -1);
    std::fill(scores + found, scores + count, -kInfinity);
  }

 private:
  // Writes the chosen `lanes` as the candidates from `at` on, and returns where they end.
  ALWAYS_INLINE Index write(Index at, Ints ranks, Ints keys, BitMask lanes) const {
    store_compressed(ranks_ + at, ranks, lanes);
    store_compressed(keys_ + at, keys, lanes);
    return at + std::popcount(lanes);
  }

  void add_keys(const Rank* ranks, BitMask better, Index first_key) {
    Index size = size_;
#ifdef JAX_ATTN_AVX512
    UNROLLED for (int j = 0; j < kTile; j += kLanes) {
      const Ints keys = Ints(Words(lane_indices()) + std::uint32_t(first_key + j));
      size = write(size, load<Ints>(ranks + j), keys, better >> j & bits_below(kLanes));
    }
#else
    for (; better != 0; better &= better - 1, ++size) {
      const int j = std::countr_zero(better);
      ranks_[size] = ranks[j], keys_[size] = first_key + j;
    }
#endif
    size_ = size;
  }

  // Each block has one candidate, its first best key. If the block began in an earlier tile, that is the last one.
  void add_blocks(const Rank* ranks, BitMask better, Index first_key) {
    const std::uint32_t block_size = wanted_->block_size;
    while (better != 0) {
      const int first = std::countr_zero(better);
      const Range block = nth_interval(std::uint32_t(first_key + first) / block_size, block_size);
      const BitMask own = better & bits_below(block.end - first_key);
      better &= ~own;
      const int best = first_best(ranks, own);
      const bool is_new = size_ == 0 || keys_[size_ - 1] < block.begin;
      if (!is_new && ranks[best] <= ranks_[size_ - 1]) continue;
      size_ += is_new;
      ranks_[size_ - 1] = ranks[best], keys_[size_ - 1] = first_key + best;
    }
  }

  // Which of the `chosen` among a tile's ranks is the first with the largest.
  static int first_best(const Rank* ranks, BitMask chosen) {
    constexpr int kWorthVectors = 8;
    if (std::popcount(chosen) < kWorthVectors) {
      int best = std::countr_zero(chosen);
      while (chosen &= chosen - 1)
        best = ranks[std::countr_zero(chosen)] > ranks[best] ? std::countr_zero(chosen) : best;
      return best;
    }
    Ints largest = Ints{} + kNoRank;
    UNROLLED for (int j = 0; j < kTile; j += kLanes) {
      const Ints each = Ints(select(chosen >> j, load(ranks + j), Vec(largest)));
      largest = each > largest ? each : largest;
    }
    const Rank best = largest_lane(largest);
    BitMask as_good = 0;
    UNROLLED for (int j = 0; j < kTile; j += kLanes) as_good |= lanes_from(load<Ints>(ranks + j), best) << j;
    return std::countr_zero(as_good & chosen);
  }

  // Fills up the last vector of ranks, for the loops that read whole vectors.
  Rank pad_and_find_largest() {
    Ints largest = Ints{} + kNoRank;
    store(ranks_ + size_, largest);
    for (Index first = 0; first < size_; first += kLanes) {
      const Ints each = load<Ints>(ranks_ + first);
      largest = each > largest ? each : largest;
    }
    return largest_lane(largest);
  }

  Index count_from(Rank least) const {
    Ints counts = {};
    for (Index first = 0; first < size_; first += kLanes) counts -= load<Ints>(ranks_ + first) >= least;
    std::int32_t total = 0;
    UNROLLED for (int i = 0; i < kLanes; ++i) total += counts[i];
    return total;
  }

  // A stable radix sort, by the lowest `bits` of each upper half. Returns the one of its arrays that has the result.
  static const std::uint64_t* sort_by_upper_half(std::uint64_t* from, std::uint64_t* to, Index size, int bits) {
    constexpr int kWidestDigit = 10;
    if (bits == 0) return from;
    const int passes = ceil_div(bits, std::min<int>(std::bit_width(std::uint64_t(size)) + 1, kWidestDigit));
    const int width = ceil_div(bits, passes), digits = 1 << width;
    for (int shift = 32; shift < 32 + bits; shift += width, std::swap(from, to)) {
      std::uint32_t starts[1 << kWidestDigit];
      std::fill_n(starts, digits, 0);
      for (Index i = 0; i < size; ++i) ++starts[from[i] >> shift & (digits - 1)];
      for (std::uint32_t digit = 0, total = 0; int(digit) < digits; ++digit)
        total += std::exchange(starts[digit], total);
      for (Index i = 0; i < size; ++i) to[starts[from[i] >> shift & (digits - 1)]++] = from[i];
    }
    return from;
  }

  const SelectionSize* wanted_;
  Rank* ranks_;  // The candidates, in the order of their keys.
  std::int32_t* keys_;
  Index size_ = 0;
  Rank threshold_ = kRankOfMinusInfinity;  // A later key must beat this rank. No candidate is below it.
};

}  // namespace
}  // namespace jax_attn::cpu
