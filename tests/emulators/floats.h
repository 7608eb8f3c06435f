// The two 16-bit float types in portable software, rounding to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

template <class To, class From>
inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Half {
  uint16_t bits;

  static Half from(float x) {
    const uint16_t sign = std::signbit(x) << 15;
    const float a = std::fabs(x);
    if (!(a < 65520.0f)) return {uint16_t(sign | (std::isnan(x) ? 0x7e00 : 0x7c00))};
    if (a < 0x1p-14f) return {uint16_t(sign | int(std::nearbyint(a * 0x1p24f)))};
    const uint32_t rebiased = bit_cast<uint32_t>(a) - (112 << 23);
    return {uint16_t(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13)};
  }

  float value() const {
    const uint32_t rest = bits & 0x7fff, rebias = rest >= 0x7c00 ? 224 : 112;
    const float a = rest < 0x400 ? rest * 0x1p-24f : bit_cast<float>((rest << 13) + (rebias << 23));
    return bits >> 15 ? -a : a;
  }
};

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    return {uint16_t(std::isnan(x) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }

  float value() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace emulator
