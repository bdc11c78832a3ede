// The order in which blocks add to dQ, when that must be reproducible.
#pragma once

#include "walk.cuh"

// Key tiles add to one tile of dQ from the last to the first. That is also the order in which their blocks start, so a
// block waits only for one that is already running; and under a causal mask each finds its first query tile free.
// The tile's counter holds 1 + the key tile that added last.
class Turn {
 public:
  // The whole warp calls this.
  DEVICE Turn(const Parameters& p, const Mask& mask, int example, int head, int query_tile, int key_tile)
      : counter_(p.turns + head_start(p, example, head, ceil_div(p.queries, Tiles::kQueries)) + query_tile),
        mine_(key_tile + 1) {
    Walk<Along::kKeys> later(mask, query_tile);
    later.keep({key_tile + 1, p.tiles});
    const Visit previous = later.next(head);
    previous_ = previous ? previous.index + 1 : 0;
  }

  // One thread calls each, with a barrier between it and the additions of any other thread.
  DEVICE void wait() const {
    int last;
    do {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(last) : "l"(counter_) : "memory");
    } while (last != previous_);
  }

  DEVICE void pass() const {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter_), "r"(mine_) : "memory");
  }

 private:
  int* counter_;
  int mine_, previous_;
};
