#include "cpu/variants.h"

#include <atomic>
#include <stdexcept>

#if defined(JAX_ATTN_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(JAX_ATTN_ARM)
#include <sys/auxv.h>
#endif

namespace jax_attn::cpu {
namespace {

std::vector<const Variant*> detect() {
  std::vector<const Variant*> found = {&portable};
#ifdef JAX_ATTN_X86
  // Every processor with these two has F16C too, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.insert(found.begin(), &avx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return found;
  found.insert(found.begin(), &avx512);
  // A bfloat16 dot product does the work of two FMAs. AMD issues them equally fast, but Intel's takes as long as four
  // FMAs (measured on Emerald Rapids), so there it is better to widen the inputs.
  if (__builtin_cpu_supports("avx512bf16")) found.insert(found.begin() + !__builtin_cpu_is("amd"), &avx512_bf16);
#elif defined(JAX_ATTN_ARM) && defined(__APPLE__)
  found.insert(found.begin(), &neon);
  // Apple's cores are reported to issue a bfloat16 dot product at a fraction of an FMA's rate, so it comes second.
  int has_bfloat16 = 0;
  std::size_t size = sizeof has_bfloat16;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bfloat16, &size, nullptr, 0);
  if (has_bfloat16) found.insert(found.begin() + 1, &neon_bf16);
#elif defined(JAX_ATTN_ARM)
  found.insert(found.begin(), &neon);
  constexpr unsigned long kHasBFloat16 = 1 << 14;  // HWCAP2_BF16, which the headers of manylinux lack.
  if (getauxval(AT_HWCAP2) & kHasBFloat16) found.insert(found.begin(), &neon_bf16);
#endif
  return found;
}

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

const Variant& choose_variant(bool is_all_bfloat16, bool is_small, double wish) {
  const Variant* variant = preferred;
  if (!variant && wish >= 0 && wish < kVariantNames.size()) variant = find_runnable(kVariantNames[std::size_t(wish)]);
  if (!variant) variant = runnable().front();
  const auto serves_all = [](const Variant* each) { return each->decode != nullptr; };
  return serves_all(variant) || (is_all_bfloat16 && !is_small) ? *variant
                                                               : **std::ranges::find_if(runnable(), serves_all);
}

void prefer_variant(const std::string& name) {
  const Variant* found = find_runnable(name);
  if (!found && !name.empty()) throw std::invalid_argument("This processor cannot run " + name);
  preferred = found;
}

}  // namespace jax_attn::cpu
