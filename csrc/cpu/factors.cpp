#include "cpu/factors.h"

#include "core/entry_point.h"

#ifdef __AVX512F__
#include <cpuid.h>
#endif

namespace msf::cpu {
namespace {

bool gains_from_pairs() {
#ifdef __AVX512F__
  constexpr unsigned kAmx = 1u << 22, kAvx512Bf16 = 1u << 5;
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  // The cores that have AMX run a pair's instruction slower than two float32 ones.
  if (eax < 1 || (edx & kAmx)) return false;
  __cpuid_count(7, 1, eax, ebx, ecx, edx);
  return eax & kAvx512Bf16;
#else
  return kMayHavePairs;
#endif
}

}  // namespace

Factors narrow_factors() {
  static const Factors chosen = gains_from_pairs() ? Factors::kPairs : Factors::kRounded;
  return chosen;
}

MSF_EXPORT int HasBFloat16Products() { return narrow_factors() == Factors::kPairs; }

}  // namespace msf::cpu
