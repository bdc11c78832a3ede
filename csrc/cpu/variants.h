// The kernels are compiled once for each instruction set, and chosen when they run.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/call.h"
#include "cpu/workers.h"

namespace jax_attn::cpu {

using Pass = void (*)(const Call&, const Workers&);

struct Variant {
  const char* name;
  Pass forward, decode, tangent, backward;  // The bfloat16 variants have no `decode`.
};

// Each is defined by one compilation of kernels/variant.cc.
extern const Variant portable, avx2, avx512, avx512_bf16, neon, neon_bf16;

// Compiled programs hold indices into this.
inline constexpr std::array<std::string_view, 6> kVariantNames = {"portable",    "avx2", "avx512",
                                                                  "avx512_bf16", "neon", "neon_bf16"};

// The names of those that this processor can run, fastest first.
std::vector<std::string> runnable_variants();

// `is_small` is for a call that is short or tiny. All passes of a call get the same variant, so they see the same
// scores. A tuned call has a `wish`, which indexes `kVariantNames`. On a processor that cannot run it, it gets the
// usual one.
const Variant& choose_variant(bool is_all_bfloat16, bool is_small, double wish);

// For tests and the benchmark: makes this variant the first choice of the whole process. An empty name undoes that.
void prefer_variant(const std::string& name);

}  // namespace jax_attn::cpu
