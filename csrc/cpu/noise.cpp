#include "core/noise.h"

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
#include "cpu/transpose.h"
#include "cpu/writable.h"

namespace msf::cpu {
namespace {

struct Lanes {
  using Words = Bits;
  using Floats = Vec;
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));

  // Of the low word of each pair. GCC would multiply the high ones too.
  static MSF_INLINE Vec products(Pairs x, uint32_t factor) {
#if defined(__AVX512F__)
    return bit_cast<Vec>(_mm512_mul_epu32(bit_cast<__m512i>(x), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
    return bit_cast<Vec>(_mm256_mul_epu32(bit_cast<__m256i>(x), _mm256_set1_epi64x(factor)));
#else
    return bit_cast<Vec>((x & 0xffffffff) * factor);
#endif
  }

  template <int Half>
  struct OfEachPair {
    static constexpr int lane(int i) { return i / 2 * 2 + Half + i % 2 * kLanes; }
  };

  static MSF_INLINE void multiply(Bits x, uint32_t factor, Bits& high, Bits& low) {
    const Pairs pairs = bit_cast<Pairs>(x);
    const Vec even = products(pairs, factor), odd = products(pairs >> 32, factor);
    low = bits_of(shuffle<OfEachPair<0>>(even, odd));
    high = bits_of(shuffle<OfEachPair<1>>(even, odd));
  }

  static MSF_INLINE Vec value_of(Bits x) { return __builtin_convertvector(bit_cast<Ints>(x), Vec); }
  static MSF_INLINE Vec with_bits(Bits x) { return bit_cast<Vec>(x); }
  static MSF_INLINE Bits bits_of(Vec x) { return bit_cast<Bits>(x); }
};

constexpr int kDrawn = 4 * kLanes;
static_assert(kChunkSize % kDrawn == 0);

// z for kDrawn elements from `first` on. Each lane draws a quad, and takes the one that comes to
// its place when each block of 4 x 4 is transposed.
MSF_INLINE std::array<Vec, 4> draw(const NoiseRule& rule, int64_t first) {
  using Low = InterleaveWithinGroups<0>;
  using High = InterleaveWithinGroups<1>;
  const Bits lane = bit_cast<Bits>(lane_index());
  const auto [a, b, c, d] = rule.draw<Lanes>(first / 4, lane % 4 * (kLanes / 4) + lane / 4);
  const Vec low_ac = shuffle<Low>(a, c), high_ac = shuffle<High>(a, c);
  const Vec low_bd = shuffle<Low>(b, d), high_bd = shuffle<High>(b, d);
  return {shuffle<Low>(low_ac, low_bd), shuffle<High>(low_ac, low_bd),
          shuffle<Low>(high_ac, high_bd), shuffle<High>(high_ac, high_bd)};
}

void add_noise(const NoiseRule rule, float* tensor, int64_t begin, int64_t end) {
  for (int64_t first = begin; first < end; first += kDrawn) {
    const auto z = draw(rule, first);
    float* sums = tensor + first;
    for_each_vector(std::min<int64_t>(kDrawn, end - first), [&](int64_t i, auto count) {
      store(sums + i, rule(load(sums + i, count), z[i / kLanes]), count);
    });
  }
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const AddNoise& p, void*) {
  require(is_amount(*p.settings.deviation), "deviation", "must be finite and not negative");
  require(is_amount(*p.settings.scale), "scale", "must be finite and not negative");
  cpu::require_writable<NoiseRule>({&p.sums});
  cpu::Chunks(p.sums).in_parallel([&](int64_t, int64_t tensor, const Entry<1>& part) {
    float* whole = p.sums[tensor].spans[0].as<float>();
    const int64_t begin = part.spans[0].as<float>() - whole;
    cpu::add_noise(NoiseRule(tensor, p.settings), whole, begin, begin + part.numel);
  });
}

MSF_ENTRY_POINT(AddNoise)
