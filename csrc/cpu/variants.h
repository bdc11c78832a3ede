// A variant is the kernels compiled for one instruction set. The variant for a call is chosen at run time.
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
  bool takes_all_dtypes;  // If not, it takes only bfloat16.
  Pass forward, decode, tangent, backward;
};

// Each is defined by one compilation of kernels/variant.cc.
extern const Variant portable, avx2, avx512, avx512_bf16, neon, neon_bf16;

// Compiled and exported programs store indices into this list.
inline constexpr std::array<std::string_view, 6> kVariantNames = {"portable",    "avx2", "avx512",
                                                                  "avx512_bf16", "neon", "neon_bf16"};

// Returns the names of the variants that this processor can run, fastest first.
std::vector<std::string> runnable_variants();

// `is_small` says that the call is short or tiny, and so is faster without bfloat16 dot products. All passes of a call
// get the same variant, so they compute the same scores. `tuned_variant` is the tuner's choice as an index into
// `kVariantNames`, or -1. If this processor cannot run that variant, the default is used.
const Variant& choose_variant(bool is_all_bfloat16, bool is_small, double tuned_variant);

// For tests and the benchmark: makes this variant the first choice of the whole process. An empty name undoes that.
void prefer_variant(const std::string& name);

}  // namespace jax_attn::cpu
