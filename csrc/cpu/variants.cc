#include "cpu/variants.h"

#include <atomic>
#include <stdexcept>

#if defined(JAX_ATTN_X86)
#include <cpuid.h>
#elif defined(JAX_ATTN_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(JAX_ATTN_ARM)
#include <sys/auxv.h>
#endif

namespace jax_attn::cpu {
namespace {

// Each version of `detect` returns the variants that the processor can run, fastest first.
#if defined(JAX_ATTN_X86)

// This avoids `__builtin_cpu_supports`, which reads a table that the compiler's runtime must fill. Zig's leaves it
// empty.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

unsigned os_enabled_state() {
  unsigned state_bits;
  asm volatile("xgetbv" : "=a"(state_bits) : "c"(0) : "edx");
  return state_bits;
}

std::vector<const Variant*> detect() {
  constexpr unsigned kYmm = 0x6, kZmm = 0xE6, kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  if (!has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {&portable};
  const unsigned extensions = Cpuid(7).ebx, saved = os_enabled_state();
  if (!has_all(extensions, bit_AVX2) || !has_all(saved, kYmm)) return {&portable};
  if (!has_all(extensions, kAvx512) || !has_all(saved, kZmm)) return {&avx2, &portable};
  if (!has_all(Cpuid(7, 1).eax, bit_AVX512BF16)) return {&avx512, &avx2, &portable};
  // A bfloat16 dot product does the work of two FMAs. AMD issues them equally fast, but Intel's takes as long as four
  // FMAs (measured on Emerald Rapids), so there it is better to widen the inputs.
  if (Cpuid(0).ebx == signature_AMD_ebx) return {&avx512_bf16, &avx512, &avx2, &portable};
  return {&avx512, &avx512_bf16, &avx2, &portable};
}

#elif defined(JAX_ATTN_ARM) && defined(__APPLE__)

std::vector<const Variant*> detect() {
  int has_bfloat16 = 0;
  std::size_t size = sizeof has_bfloat16;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bfloat16, &size, nullptr, 0);
  // Apple's cores are reported to issue a bfloat16 dot product at a fraction of an FMA's rate, so it comes second.
  if (has_bfloat16) return {&neon, &neon_bf16, &portable};
  return {&neon, &portable};
}

#elif defined(JAX_ATTN_ARM)

std::vector<const Variant*> detect() {
  constexpr unsigned long kHasBFloat16 = 1 << 14;  // HWCAP2_BF16, which the headers of manylinux lack.
  if (getauxval(AT_HWCAP2) & kHasBFloat16) return {&neon_bf16, &neon, &portable};
  return {&neon, &portable};
}

#else

std::vector<const Variant*> detect() { return {&portable}; }

#endif

const std::vector<const Variant*>& runnable() {
  static const std::vector<const Variant*> variants = detect();
  return variants;
}

const Variant* find_runnable(std::string_view name) {
  const auto found = std::find_if(runnable().begin(), runnable().end(), [&](auto* v) { return name == v->name; });
  return found == runnable().end() ? nullptr : *found;
}

std::atomic<const Variant*> preferred = nullptr;

}  // namespace

std::vector<std::string> runnable_variants() {
  std::vector<std::string> names;
  for (const Variant* variant : runnable()) names.emplace_back(variant->name);
  return names;
}

const Variant& choose_variant(bool is_all_bfloat16, bool is_small, double tuned_variant) {
  const Variant* variant = preferred;
  if (!variant && tuned_variant >= 0 && tuned_variant < kVariantNames.size())
    variant = find_runnable(kVariantNames[std::size_t(tuned_variant)]);
  if (!variant) variant = runnable().front();
  if (variant->takes_all_dtypes || (is_all_bfloat16 && !is_small)) return *variant;
  return **std::ranges::find_if(runnable(), &Variant::takes_all_dtypes);
}

void prefer_variant(const std::string& name) {
  const Variant* found = find_runnable(name);
  if (!found && !name.empty()) throw std::invalid_argument("This processor cannot run " + name);
  preferred = found;
}

}  // namespace jax_attn::cpu
