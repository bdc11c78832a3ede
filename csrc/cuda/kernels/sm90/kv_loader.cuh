// The forward kernel's producer fills the pipelines of K and V with one of two loaders. The consumers get the same
// swizzled tiles from both, so their code does not depend on how the keys are stored.
//
//   - `TmaKvLoader` takes one warp. It reads arrays and caches of Element, whole or in pages of a multiple of 8 tokens.
//   - `CopyingKvLoader` takes the whole producer warpgroup. It reads any page size, and converts and scales elements.
//
// `start` waits for a free stage and requests a tile. `finish` hands the last tile to the consumers, unless that has
// been done. Its `has_later_load` says whether the other loader has started a tile since.
#pragma once

#include "attention/kv_cache.cuh"
#include "sm90/copy.cuh"

constexpr int kProducerWarps = Tiles::kKvByTma ? 1 : 4;

// The kernel's parameters for the keys, and for the values. `map` is a template, since only a kernel that loads them by
// TMA has their tensor maps.
struct Keys {
  static constexpr int kWidth = Options::kHeadDim;
  static constexpr bool kScaled = Options::Storage::kKeyScales;
  static DEVICE auto& tensor(const Parameters& p) { return p.key; }
  static DEVICE auto& scales(const Parameters& p) { return p.key_scales; }
  static DEVICE auto& map(const auto& p) { return p.key_map; }
  static DEVICE int stored_example(const Parameters& p, int example) { return key_example(p, example); }
};
struct Values {
  static constexpr int kWidth = Options::kValueDim;
  static constexpr bool kScaled = Options::Storage::kValueScales;
  static DEVICE auto& tensor(const Parameters& p) { return p.value; }
  static DEVICE auto& scales(const Parameters& p) { return p.value_scales; }
  static DEVICE auto& map(const auto& p) { return p.value_map; }
  static DEVICE int stored_example(const Parameters& p, int example) { return value_example(p, example); }
};

template <class Source>
DEVICE void prefetch_kv_map(const Parameters& p) {
  if constexpr (Tiles::kKvByTma) prefetch_tensor_map(Source::map(p));
}

// One key head of one example. No page-table entry is read for keys outside `valid_keys`.
struct KvHead {
  int example, head, layer;
  Range valid_keys;
};

// With kZeroPadded, invalid keys become zeros, and otherwise anything. Only one loader of a kernel may have it, since
// it then uses `private_barrier`.
template <class Source, class Tile, bool kZeroPadded>
class TmaKvLoader {
 public:
  DEVICE TmaKvLoader(Pipeline<Tiles::kStages>& pipeline, Mbarrier& private_barrier)
      : stages_(pipeline), loader_(private_barrier) {}

  DEVICE void start(const Parameters& p, const auto& buffers, KvHead head, int key_tile) {
    const int first_key = key_tile * Tile::kRows;
    if constexpr (Options::Storage::kPageSize == 0) {
      constexpr bool kClears = kZeroPadded && Options::kKeyLengths;
      stages_.acquire();
      loader_.load_zero_padded<kClears>(buffers[stages_.stage()], Source::map(p), coord_of(p, head, first_key),
                                        head.valid_keys.end, p.keys, stages_.full());
    } else {
      load_pages(p, buffers[stages_.stage()], head, first_key);
    }
    stages_.release();
  }

  // The stage's barrier counts TMA's bytes, so the consumers wait for those themselves.
  DEVICE void finish(const auto&, bool) {}

 private:
  static DEVICE auto coord_of(const Parameters& p, KvHead head, int slot) {
    const TileCoord coord{Source::stored_example(p, head.example), head.head, slot};
    if constexpr (Options::Storage::kLayers) {
      return StackedTileCoord{coord, head.layer};
    } else {
      return coord;
    }
  }

  // Loads the tile in boxes that each lie within a page, and skips those that have no valid key. TMA checks every box
  // against the pool's size, so no entry of the page table can make it read out of bounds.
  DEVICE void load_pages(const Parameters& p, Tile tile, KvHead head, int first_key) {
    constexpr int kBoxRows = Tiles::kKvBoxRows, kBoxes = Tile::kRows / kBoxRows;
    static_assert(kBoxRows % 8 == 0 && Tile::kRows % kBoxRows == 0 && kBoxes <= 32);
    const Range rows{max(head.valid_keys.begin - first_key, 0), min(head.valid_keys.end - first_key, Tile::kRows)};
    const Range boxes{int(unsigned(rows.begin) / kBoxRows), ceil_div(rows.end, kBoxRows)};

    // Each lane looks up one box's page, while the warp waits for the stage.
    const int lane = lane_index();
    const int slot = slot_of_key(p, head.example, first_key + lane * kBoxRows, lane >= boxes.begin && lane < boxes.end);
    auto coord = coord_of(p, head, 0);
    stages_.acquire();

    const bool clears = kZeroPadded && rows.end - rows.begin < Tile::kRows;
    Mbarrier& barrier = clears ? loader_.private_barrier() : stages_.full();
    if (elect_one()) barrier.expect_tx((boxes.end - boxes.begin) * kBoxRows * Tile::kRowBytes);
    _Pragma("unroll 1") for (int box = boxes.begin; box < boxes.end; ++box) {
      coord.row = __shfl_sync(kFullWarpMask, slot, box);
      if (elect_one()) tma_load_panels(tile, box * kBoxRows, Source::map(p), coord, barrier);
    }
    if (clears) {
      loader_.wait_for_private_loads();
      clear_rows(tile, {0, rows.begin});
      clear_rows(tile, {rows.end, Tile::kRows});
    }
  }

  PipelineWriter<Tiles::kStages> stages_;
  TmaLoader loader_;
};

// Copies by cp.async, which zero-fills invalid keys. The warpgroup passes over the tile a few rows at a time, and each
// thread takes one 16-byte chunk in every panel. Narrow elements land at the start of their chunk, where the same
// thread widens them.
template <class Source, class Tile>
class CopyingKvLoader {
  using Stored = decltype(pointee_type(Source::tensor(*static_cast<const Parameters*>(nullptr)).data));
  static constexpr int kChunkElements = 16 / sizeof(Element), kCopyBytes = kChunkElements * sizeof(Stored);
  static constexpr int kThreadsPerRow = Tile::kSwizzleBytes / 16, kWarpRows = 32 / kThreadsPerRow;
  static constexpr int kRowsPerPass = kProducerWarps * kWarpRows;
  static_assert(kCopyBytes <= 16 && Tile::kRows <= 32 * kProducerWarps && Tile::kRows % kWarpRows == 0);

 public:
  DEVICE explicit CopyingKvLoader(Pipeline<Tiles::kStages>& pipeline) : stages_(pipeline) {}

  DEVICE void start(const Parameters& p, const auto& buffers, KvHead head, int key_tile) {
    // Each lane looks up the slot and the scale of one of its warp's rows.
    const int row = lane_index() / kWarpRows * kRowsPerPass + warp_row() + lane_index() % kWarpRows;
    const int key = key_tile * Tile::kRows + row, example = Source::stored_example(p, head.example);
    const bool is_valid = row < Tile::kRows && key >= head.valid_keys.begin && key < head.valid_keys.end;
    const int slot = slot_of_key(p, head.example, key, is_valid);
    if constexpr (Source::kScaled) {
      const auto& scales = Source::scales(p);
      const float* scale = row_pointer(scales, example, head.head, slot) + head.layer * scales.layer;
      scale_ = __uint_as_float(predicated_load<4>(is_valid, scale));
    }

    const auto& tensor = Source::tensor(p);
    const Stored* first_chunk = row_pointer(tensor, example, head.head, 0) + head.layer * tensor.layer + column();
    stages_.acquire();
    for_each_pass(buffers[stages_.stage()], [&](unsigned address, int lane_of_row) {
      const int row_slot = __shfl_sync(kFullWarpMask, is_valid ? slot : -1, lane_of_row);
      const Stored* source = first_chunk + row_slot * tensor.row;
      UNROLLED_FOR (int offset = 0; offset < Tile::kColumns; offset += Tile::kPanelColumns) {
        const bool in_width = offset + Tile::kPanelColumns <= Source::kWidth || offset + column() < Source::kWidth;
        cp_async<kCopyBytes>(Tile::advance(address, 0, offset), source + offset, row_slot >= 0 && in_width);
      }
    });
    cp_async_commit();
    is_in_flight_ = true;
  }

  DEVICE void finish(const auto& buffers, bool has_later_load) {
    if (!is_in_flight_) return;
    has_later_load ? cp_async_wait<1>() : cp_async_wait<0>();
    if constexpr (!kIsSame<Stored, Element> || Source::kScaled) convert(buffers[stages_.stage()]);
    fence_proxy_async_shared();
    stages_.release();
    is_in_flight_ = false;
  }

 private:
  static DEVICE int warp_row() { return thread_index() / 32 * kWarpRows; }
  static DEVICE int column() { return lane_index() % kThreadsPerRow * kChunkElements; }

  // Calls `body` with the address of the thread's first chunk in a row, and the lane that looked that row up.
  static DEVICE void for_each_pass(Tile tile, auto body) {
    const int row_in_warp = lane_index() / kThreadsPerRow;
    const unsigned first = tile.address(warp_row() + row_in_warp, column());
    _Pragma("unroll 1") for (int pass = 0; pass < ceil_div(Tile::kRows, kRowsPerPass); ++pass) {
      if (Tile::kRows % kRowsPerPass != 0 && pass * kRowsPerPass + warp_row() >= Tile::kRows) break;
      body(Tile::advance(first, pass * kRowsPerPass, 0), pass * kWarpRows + row_in_warp);
    }
  }

  DEVICE void convert(Tile tile) const {
    for_each_pass(tile, [&](unsigned address, int lane_of_row) {
      const float scale = Source::kScaled ? __shfl_sync(kFullWarpMask, scale_, lane_of_row) : 1;
      uint4 chunks[Tile::kPanels];  // All are requested first, so that their latencies overlap.
      UNROLLED_FOR (int i = 0; i < Tile::kPanels; ++i) {
        chunks[i] = load_shared_bytes<kCopyBytes>(address + i * Tile::kPanelBytes);
      }
      UNROLLED_FOR (int i = 0; i < Tile::kPanels; ++i) {
        convert_and_store<Stored, Source::kScaled>(address + i * Tile::kPanelBytes, &chunks[i].x, scale);
      }
    });
  }

  PipelineWriter<Tiles::kStages> stages_;
  float scale_;
  bool is_in_flight_ = false;
};

template <class Source, class Tile, bool kZeroPadded>
DEVICE auto make_kv_loader(Pipeline<Tiles::kStages>& pipeline, Mbarrier& private_barrier) {
  if constexpr (Tiles::kKvByTma) {
    return TmaKvLoader<Source, Tile, kZeroPadded>(pipeline, private_barrier);
  } else {
    return CopyingKvLoader<Source, Tile>(pipeline);
  }
}
