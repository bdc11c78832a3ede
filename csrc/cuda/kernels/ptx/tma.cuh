// The tensor memory accelerator. Every tensor map has the axes (column, row, head, example).
#pragma once

#include "ptx/barrier.cuh"

// Where a tile begins in a query-like or key-like array.
struct Corner {
  int example, head, row;
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts to load one box, whose bytes `full` must expect.
DEVICE void tma_load(unsigned to, const TensorMap& map, Corner corner, int column, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(column), "r"(corner.row), "r"(corner.head), "r"(corner.example), "r"(full.address())
      : "memory");
}

enum class Write { kStore, kAdd };

// Starts to write one box. `tma_commit` makes a group of those so far, for the waits below.
template <Write kWrite>
DEVICE void tma_write(const TensorMap& map, Corner corner, int column, unsigned from) {
#define BULK_WRITE(instruction)                                                                                   \
  asm volatile(instruction ".bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map), "r"(column), "r"(corner.row), \
               "r"(corner.head), "r"(corner.example), "r"(from)                                                   \
               : "memory")
  if constexpr (kWrite == Write::kStore) BULK_WRITE("cp.async.bulk.tensor.4d.global.shared::cta");
  if constexpr (kWrite == Write::kAdd) BULK_WRITE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile");
#undef BULK_WRITE
}
DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the warp's writes have read shared memory, or until they have reached global memory.
DEVICE void finish_reading() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}
DEVICE void finish_writing() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
