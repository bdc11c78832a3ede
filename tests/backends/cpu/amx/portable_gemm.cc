// amx_gemm.h on any processor: with portable vectors, and a `TileUnit` in place of the instructions.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "cpu/workers.h"
#include "tile_unit.h"

// These come after the standard headers, as in variant.cc.
#include "cpu/kernels/amx.h"

namespace jax_attn::cpu {
namespace {
namespace amx {

TileUnit unit;
void configure(const Configuration& configuration) { unit.configure(&configuration); }
void release() { unit.release(); }

template <int kTile>
void zero() {
  unit.zero(kTile);
}

template <int kTile>
void load(const float* from, Index stride_bytes) {
  unit.load(kTile, from, stride_bytes);
}

template <int kTile>
void store(float* to, Index stride_bytes) {
  unit.store(kTile, to, stride_bytes);
}

template <int kSums, int kLhs, int kRhs>
void multiply_add() {
  unit.multiply_add(kSums, kLhs, kRhs);
}

}  // namespace amx
}  // namespace
}  // namespace jax_attn::cpu

#include "cpu/kernels/amx_gemm.h"

using namespace jax_attn::cpu;

// A portable build counts one element in a word, so its depth is the number of words.
extern "C" void multiply(float* result, Index result_stride, float* lhs, Index row_stride, Index depth_stride,
                         float* rhs, Index rhs_stride, Index rows, Index columns, Index words, Index kind,
                         float* factors) {
  const GemmScope scope;
  Prefetcher prefetcher;
  const GemmUpdate updates[] = {assign(factors[0]), add(factors[0]), rescale_and_add(factors)};
  gemm({result, result_stride}, {lhs, row_stride, depth_stride}, {rhs, rhs_stride}, {rows, columns, words},
       updates[kind], prefetcher);
}
