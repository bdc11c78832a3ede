#include "cpu/variants.h"

#include <atomic>
#include <stdexcept>

#if defined(JAX_ATTN_X86)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(JAX_ATTN_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(JAX_ATTN_ARM)
#include <sys/auxv.h>
#endif

namespace jax_attn::cpu {
namespace {

// Each version of `detect` returns the variants that the processor can run, fastest first. It leaves out AMX.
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
  if (!has_all(Cpuid(7, 1).eax, bit_AVX512BF16) || !has_all(Cpuid(7).ecx, bit_AVX512VBMI))
    return {&avx512, &avx2, &portable};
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

const std::vector<const Variant*>& defaults() {
  static const std::vector<const Variant*> variants = detect();
  return variants;
}

std::atomic<const Variant*> preferred = nullptr;
std::atomic<bool> is_amx_assumed = false;

// Returns the AMX variant if it can run. It has never been timed, so it is not among the defaults.
//
// Linux lets a process use AMX only after it has asked. That enlarges the process's signal stacks, so it is put off
// until something wants this variant.
const Variant* runnable_amx() {
#if defined(JAX_ATTN_X86) && defined(__linux__)
  if (std::ranges::count(defaults(), &avx512_bf16) == 0) return nullptr;
  constexpr unsigned kAmxBFloat16 = 1 << 22, kAmxTile = 1 << 24, kTileState = 3 << 17;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
  static const bool is_native = has_all(Cpuid(7).edx, kAmxBFloat16 | kAmxTile) &&
                                has_all(os_enabled_state(), kTileState) &&
                                syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  if (is_native || is_amx_assumed) return &amx_bf16;
#endif
  return nullptr;
}

constexpr std::string_view kAmxName = "amx_bf16";

const Variant* find_runnable(std::string_view name) {
  if (name == kAmxName) return runnable_amx();
  const auto found = std::ranges::find_if(defaults(), [&](auto* variant) { return name == variant->name; });
  return found == defaults().end() ? nullptr : *found;
}

bool suits(const Variant& variant, CallTraits call) {
  if (variant.takes_all_dtypes) return true;
  // AMX sums in another order than the decode kernel. And tiny calls are faster in float32, but a batch-invariant one
  // must round as a long one does.
  return call.fits_bfloat16 && (call.is_batch_invariant ? variant.name != kAmxName : !call.is_tiny);
}

}  // namespace

std::vector<std::string> runnable_variants() {
  std::vector<std::string> names;
  for (const Variant* variant : defaults()) names.emplace_back(variant->name);
  if (runnable_amx()) names.emplace(names.end() - 1, kAmxName);
  return names;
}

const Variant& choose_variant(CallTraits call, double tuned_variant) {
  const Variant* variant = preferred;
  if (!variant && tuned_variant >= 0 && tuned_variant < kVariantNames.size())
    variant = find_runnable(kVariantNames[std::size_t(tuned_variant)]);
  if (variant && suits(*variant, call)) return *variant;
  return **std::ranges::find_if(defaults(), [&](auto* each) { return suits(*each, call); });
}

void assume_amx(bool is_assumed) { is_amx_assumed = is_assumed; }

void prefer_variant(const std::string& name) {
  const Variant* found = find_runnable(name);
  if (!found && !name.empty()) throw std::invalid_argument("This processor cannot run " + name);
  preferred = found;
}

}  // namespace jax_attn::cpu
