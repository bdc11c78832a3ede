// Sparse attention's lists: turns each query's entries into the slots of the keys that it sees.
//
// Every mask is applied here, so the kernels read no other key, and mask nothing but the end of a list's last tile.
#pragma once

#include "cpu/kernels/scores.h"

namespace jax_attn::cpu {
namespace {

// What the work items of a sparse call share.
struct SparseCall {
  const Call& call;
  const ScoreOptions& options;
  const std::int32_t *const query_segments, *const key_segments;
  const Index capacity;  // The most keys that a list can name.

  SparseCall(const Call& call, const ScoreOptions& options)
      : call(call),
        options(options),
        query_segments(call.array<std::int32_t>("query_segments", "bt")),
        key_segments(call.array<std::int32_t>("key_segments", "bs")),
        capacity(call.indices.width * call.block_size) {}

  // In multiply-adds, for a pass with so many matrix products. Gathering a key costs as much as a few heads' products.
  double cost(Index products) const {
    constexpr double kCostOfGathering = 8;
    return (call.heads + kCostOfGathering * call.key_heads) * call.batch * call.queries * capacity * products *
           (call.key.width + call.value.width) / 2;
  }
};

// A tile of the scores of `rows` heads with `keys` chosen keys, for the code that expects a rectangle of the score
// matrix. That code may not ask which keys they are, so `Call` refuses the options that would.
class ListTile {
 public:
  ListTile(Index example, Index rows, Index keys) : subtile_{{example, 0, {0, rows}, {0, keys}}, nullptr} {
    if (keys % kLanes == 0) return;
    std::fill_n(visible_, rows, bits_below(keys));
    subtile_.visible = visible_;
  }
  ListTile(const ListTile&) = delete;

  operator const Subtile&() const { return subtile_; }

 private:
  Subtile subtile_;
  BitMask visible_[kTile];
};

// The lists of several queries, end to end. A *place* is an index into them all, and holds the slot of one key.
//
// The keys can be divided into *shares*. Each list then has its keys in the order of their shares, so that the backward
// pass can add to the gradients of one share while other threads add to the others.
class KeyLists {
 public:
  Range places(Index list) const { return {share_starts_[list * shares_], share_starts_[(list + 1) * shares_]}; }
  Range places(Index list, Index share) const {
    return {share_starts_[list * shares_ + share], share_starts_[list * shares_ + share + 1]};
  }

  // The places of a list's first tile, or else of the next list's that has one. They are empty if none has.
  Range first_tile(Index list) const {
    while (list < lists_ && places(list).empty()) ++list;
    return list < lists_ ? (Range{0, kTile} + places(list).begin) & places(list) : Range{};
  }

  // Calls `visit(tile, next_tile)` with the places of each tile of a list. The next may be the first of a later list.
  template <typename Visit>
  ALWAYS_INLINE void for_each_tile(Index list, Visit visit) const {
    const Range all = places(list);
    for (Index first = all.begin; first < all.end; first += kTile) {
      const Range tile = Range{first, first + kTile} & all;
      visit(tile, tile.end < all.end ? Range{tile.end, tile.end + kTile} & all : first_tile(list + 1));
    }
  }

  // The rows of `source` (keys, values, their scales or their gradients) from place `first` on.
  RowView gather(const TensorView& source, Index example, Index key_head, Index first) const {
    return source.at(example, key_head, slots_ + first);
  }

 protected:
  KeyLists(Index most_lists, Index capacity, Index shares, Scratch& scratch)
      : shares_(shares),
        slots_(scratch.allocate<std::int32_t>(most_lists * capacity + 1)),
        share_starts_(scratch.allocate<Index>(most_lists * shares + 1)) {
    share_starts_[0] = 0;
  }

  const Index shares_;
  std::int32_t* const slots_;
  Index* const share_starts_;  // [list][share], and then the end of the last list.
  Index lists_ = 0;
};

// Lists of the chosen keys that each query sees. A hash of a key's position gives its share.
class VisibleKeyLists : public KeyLists {
 public:
  VisibleKeyLists(const SparseCall& sparse, Index most_lists, Index shares, Scratch& scratch)
      : KeyLists(most_lists, sparse.capacity, shares, scratch),
        sparse_(sparse),
        call_(sparse.call),
        order_(scratch.allocate<std::int32_t>(shares > 1 ? call_.indices.width : 0)) {}

  static constexpr Index kMostShares = 16;

  // Appends one query's list. If `entry_at` is given, it gets the index within `indices` of each place's entry.
  void append(Index example, Index key_head, Index query, std::int32_t* entry_at = nullptr) {
    const std::int32_t* entries = call_.indices.from(example, key_head, query).row<std::int32_t>(0);
    const Range visible = sparse_.options.masks.band_of(example).visible_keys({query, query + 1});
    const std::int32_t* segments = sparse_.key_segments ? sparse_.key_segments + example * call_.keys : nullptr;
    const std::int32_t segment = segments ? sparse_.query_segments[example * call_.queries + query] : 0;
    const Index block_size = call_.block_size;
    Index share_ends[kMostShares] = {call_.indices.width};
    if (shares_ > 1) sort_by_share(entries, share_ends);

    Index* const starts = share_starts_ + lists_++ * shares_;
    Index end = starts[0];
    for (Index share = 0, i = 0; share < shares_; starts[++share] = end) {
      for (; i < share_ends[share]; ++i) {
        const Index at = shares_ > 1 ? order_[i] : i, first = end;
        const Range keys = nth_interval(entries[at], block_size) & visible;
        if (block_size == 1 && !segments) {  // Without a branch, which could not be predicted.
          slots_[end] = keys.begin, end += keys.size();
        } else {
          for (Index key = keys.begin; key < keys.end; ++key)
            slots_[end] = key, end += !segments || segments[key] == segment;
        }
        if (entry_at) std::fill(entry_at + first, entry_at + end, at);
      }
    }
    for (Index place = starts[0]; call_.pages.table && place < end; ++place)
      call_.pages.find_slots(example, {slots_[place], slots_[place] + Index{1}}, slots_ + place);
  }

 private:
  // About so many adjacent keys have the same share. The hardware prefetcher reads past the end of a row of dK, and
  // would otherwise take the next row from a core that is adding to it. Between cores that share no cache, that doubles
  // the backward pass's time.
  static constexpr Index kKeysInRun = 32;

  // A stable counting sort, into `order_`.
  void sort_by_share(const std::int32_t* entries, Index (&share_ends)[kMostShares]) const {
    const int shift = std::bit_width(std::uint32_t((kKeysInRun - 1) / call_.block_size));
    const auto share_of = [&](Index at) {
      return Index{(std::uint32_t(entries[at]) >> shift) * 0x9E3779B1} * shares_ >> 32;
    };
    Index sizes[kMostShares] = {};
    for (Index at = 0; at < call_.indices.width; ++at) ++sizes[share_of(at)];
    std::exclusive_scan(sizes, sizes + kMostShares, share_ends, Index{0});
    for (Index at = 0; at < call_.indices.width; ++at) order_[share_ends[share_of(at)]++] = at;
  }

  const SparseCall& sparse_;
  const Call& call_;
  std::int32_t* const order_;
};

}  // namespace
}  // namespace jax_attn::cpu
