// Which work a block takes.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

// The block's number. If blocks wait for others, it is how many started before this one: CUDA does not promise to go
// by index, and blocks that wait for one that has not started could fill the GPU. All threads call it, before shared
// memory has any other use.
template <bool kBlocksWait>
DEVICE unsigned draw_ticket(const Parameters& p) {
  if constexpr (!kBlocksWait) return blockIdx.x;
  unsigned& drawn = *reinterpret_cast<unsigned*>(shared_memory);
  if (threadIdx.x == 0) drawn = atomicAdd(p.tickets_drawn, 1);
  __syncthreads();
  const unsigned ticket = uniform(drawn);
  __syncthreads();
  return ticket;
}

// One tile of one head. Blocks that pack or loop over several query heads count them as one.
struct Work {
  int example, head, tile;
};

// Heads go in sections, which jax_attn/_backends/cuda/schedule.py sizes. Within a section the head varies fastest and
// then the tile, so with a causal mask all the long tiles start before any short one.
template <bool kLastTileFirst>
DEVICE Work locate(const Parameters& p, unsigned index) {
  const unsigned heads = p.block_heads, tiles = p.tiles, section = p.section_heads;
  const unsigned first = index / (section * tiles) * section;
  const unsigned size = min(section, p.examples * heads - first);
  const unsigned within = index - first * tiles, tile = within / size, head = first + within % size;
  return {int(head / heads), int(head % heads), int(kLastTileFirst ? tiles - 1 - tile : tile)};
}
