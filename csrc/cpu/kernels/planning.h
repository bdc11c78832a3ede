// How work is divided. Nothing here changes a bit of any result, so it may depend on the number of threads.
#pragma once

#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Roughly, in multiply-adds: `products` pairs of them for each score, and the traffic of the rows.
double cost_of(const Call& call, Index examples, Index keys, Index keys_per_query, double products) {
  constexpr double kCostOfMoving = 12;
  const double scores = double(call.heads) * call.queries * std::min(keys, keys_per_query);
  const double rows = double(call.heads) * call.queries + double(call.key_heads) * keys;
  return products * examples * (call.query.width + call.value.width) * (scores + kCostOfMoving * rows);
}

// Cuts each of several equal jobs into blocks of units: as large as `most` allows, unless threads would go short.
struct Blocks {
  Index size, count;

  Blocks(Index units, Index most, Index jobs, Index threads) {
    constexpr Index kItemsPerThread = 4;
    Index wanted = std::max(ceil_div(units, std::max<Index>(most, 1)),
                            threads > 1 ? ceil_div(kItemsPerThread * threads, jobs) : 1);
    // With a few more blocks, perhaps no thread is left idle at the end.
    const Index even = round_up(wanted, threads / std::gcd(jobs, threads));
    if (even <= 2 * wanted && wanted * jobs < 4 * kItemsPerThread * threads) wanted = even;
    size = ceil_div(units, wanted);
    count = ceil_div(units, size);
  }
};

}  // namespace
}  // namespace jax_attn::cpu
