// Hopper's tensor memory accelerator (TMA). Every tensor map has the axes (column, row, head, example), and that of a
// stacked KV cache also a fifth, the layer.
#pragma once

#include "ptx/barrier.cuh"

// The coordinates of a tile's first row in Q, K, V, the output or one of their gradients.
struct TileCoord {
  int example, head, row;
};

struct StackedTileCoord : TileCoord {
  int layer;
};

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to load one box of the tensor map. The caller must have added its bytes to `full` with `expect_tx`.
DEVICE void tma_load(unsigned destination, const TensorMap& map, TileCoord coord, int column, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(destination), "l"(&map), "r"(column), "r"(coord.row), "r"(coord.head), "r"(coord.example),
        "r"(full.address())
      : "memory");
}
DEVICE void tma_load(unsigned destination, const TensorMap& map, StackedTileCoord coord, int column, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(destination), "l"(&map), "r"(column), "r"(coord.row), "r"(coord.head), "r"(coord.example), "r"(coord.layer),
        "r"(full.address())
      : "memory");
}

enum class TmaStoreOp { kCopy, kReduceAdd };

// Starts to store one box, or to add it to global memory. `tma_store_commit` groups the stores so far for the waits
// below.
template <TmaStoreOp kOp>
DEVICE void tma_store(const TensorMap& map, TileCoord coord, int column, unsigned source) {
#define BULK_WRITE(instruction)                                                                                  \
  asm volatile(instruction ".bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map), "r"(column), "r"(coord.row), \
               "r"(coord.head), "r"(coord.example), "r"(source)                                                  \
               : "memory")
  if constexpr (kOp == TmaStoreOp::kCopy) BULK_WRITE("cp.async.bulk.tensor.4d.global.shared::cta");
  if constexpr (kOp == TmaStoreOp::kReduceAdd) BULK_WRITE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile");
#undef BULK_WRITE
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the warp's committed stores have read their shared memory, which may then be reused.
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}
// Waits until the thread's committed stores have also been written to global memory.
DEVICE void tma_store_wait_complete() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
