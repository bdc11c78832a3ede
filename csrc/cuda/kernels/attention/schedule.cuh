// Which work a block takes.
#pragma once

#include "ptx/base.cuh"

// One tile of one head. Blocks that pack or loop over several query heads count them as one.
struct Work {
  int example, head, tile;
};

// Heads go in sections whose streamed operands fit the L2 cache together. Within a section the head varies fastest and
// then the tile, so with a causal mask all the long tiles start before any short one.
template <bool kLastTileFirst>
DEVICE Work locate(const Parameters& p, unsigned index) {
  const unsigned heads = p.block_heads, tiles = p.tiles, section = p.section_heads;
  const unsigned first = index / (section * tiles) * section;
  const unsigned size = min(section, p.examples * heads - first);
  const unsigned within = index - first * tiles, tile = within / size, head = first + within % size;
  return {int(head / heads), int(head % heads), int(kLastTileFirst ? tiles - 1 - tile : tile)};
}
