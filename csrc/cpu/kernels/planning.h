// How work is divided. Nothing here changes a bit of any result, so it may depend on the number of threads.
#pragma once

#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// What an item keeps while the other side streams past. It should fit the L2 cache.
constexpr Index kResidentBytes = 640 << 10;

// Roughly, in multiply-adds: `products` pairs of them for each score, and the traffic of the rows.
double cost_of(const Call& call, double products) {
  constexpr double kCostOfMoving = 12;
  const double scores = double(call.heads) * call.queries * std::min(call.keys, call.left + call.right + 1);
  const double rows = double(call.heads) * call.queries + double(call.key_heads) * call.keys;
  return products * call.batch * (call.query.width + call.value.width) * (scores + kCostOfMoving * rows);
}

// Cuts each of several equal jobs into blocks of units: as large as `most` allows, unless threads would go short.
struct Blocks {
  Index size, count;

  Blocks(Index units, Index most, Index jobs, Index threads) {
    constexpr Index kItemsPerThread = 4;
    const Index for_threads = threads > 1 ? ceil_div(kItemsPerThread * threads, jobs) : 1;
    size = ceil_div(units, std::max(ceil_div(units, std::max<Index>(most, 1)), for_threads));
    count = ceil_div(units, size);
  }
};

}  // namespace
}  // namespace jax_attn::cpu
