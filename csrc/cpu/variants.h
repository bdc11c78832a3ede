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
  bool takes_all_dtypes;  // If not, it takes only calls that fit bfloat16.
  Pass forward, decode, tangent, backward;
  Pass ranking, ranking_derivative;  // For `top_keys`. The second is null unless it takes all dtypes.
};

// Each is defined by one compilation of kernels/variant.cc.
extern const Variant portable, avx2, avx512, avx512_bf16, neon, neon_bf16, amx_bf16;

// Compiled and exported programs store indices into this list.
inline constexpr std::array<std::string_view, 7> kVariantNames = {"portable", "avx2",      "avx512",  "avx512_bf16",
                                                                  "neon",     "neon_bf16", "amx_bf16"};

// Returns the names of the variants that this processor can run, in order of preference.
std::vector<std::string> runnable_variants();

// What decides a call's variant. All passes of a call get the same one, so they compute the same scores.
struct CallTraits {
  bool fits_bfloat16, is_tiny, is_batch_invariant;
};

// `tuned_variant` is the tuner's choice as an index into `kVariantNames`, or -1. If this processor cannot run that
// variant, the default is used.
const Variant& choose_variant(CallTraits call, double tuned_variant);

// For tests and the benchmark: makes this variant the first choice of the whole process. An empty name undoes that.
void prefer_variant(const std::string& name);

// For tests that stand in for AMX's instructions: counts `amx_bf16` as runnable wherever `avx512_bf16` is.
void assume_amx(bool is_assumed);

}  // namespace jax_attn::cpu
