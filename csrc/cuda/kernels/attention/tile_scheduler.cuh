// The tile scheduler: maps a block's id to the example, head and tile that it works on.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

// The block's id: blockIdx.x, or with kInStartOrder the number of blocks that started before this one.
//
// Kernels whose blocks wait for blocks with lower ids need the latter. CUDA does not promise to start blocks in the
// order of blockIdx, so waiting blocks could fill the GPU and deadlock it. All threads must call this, before any other
// use of shared memory.
template <bool kInStartOrder>
DEVICE unsigned logical_block_id(const Parameters& p) {
  if constexpr (!kInStartOrder) return blockIdx.x;
  unsigned& shared_id = *reinterpret_cast<unsigned*>(shared_memory);
  if (threadIdx.x == 0) shared_id = atomicAdd(p.work_counter, 1);
  __syncthreads();
  const unsigned block_id = warp_uniform(shared_id);
  __syncthreads();
  return block_id;
}

// One tile of one head. If a block packs or loops over several query heads, `head` numbers those groups of heads.
struct WorkTile {
  int example, head, tile;
};

// Heads are scheduled in sections whose data fits the L2 cache; jax_attn/_backends/cuda/schedule.py chooses their size.
// Within a section the head varies fastest and then the tile, so under a causal mask all long tiles start before any
// short one.
template <bool kLastTileFirst>
DEVICE WorkTile work_tile_at(const Parameters& p, unsigned index) {
  const unsigned heads = p.scheduled_heads, tiles = p.tiles, section = p.section_heads;
  const unsigned section_start = index / (section * tiles) * section;
  const unsigned section_size = min(section, p.examples * heads - section_start);
  const unsigned index_in_section = index - section_start * tiles, tile = index_in_section / section_size;
  const unsigned head = section_start + index_in_section % section_size;
  return {int(head / heads), int(head % heads), int(kLastTileFirst ? tiles - 1 - tile : tile)};
}
