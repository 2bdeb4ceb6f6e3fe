// The floating-point formats that are narrower than fp32. Narrowing rounds to nearest, ties to
// even.
#pragma once

#include "machine.h"

inline float from_bf16(u16 bits) { return std::bit_cast<float>(u32(bits) << 16); }

inline u16 to_bf16(float x) {
  u32 bits = std::bit_cast<u32>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// For fp16 and E4M3, whose values are all normal in fp32. `magnitude` is finite and has no sign.
template <int FRACTION, int BIAS>
float widen(u32 magnitude) {
  u32 exponent = magnitude >> FRACTION;
  if (exponent == 0) return magnitude * (1.0f / (1 << (FRACTION + BIAS - 1)));
  return std::bit_cast<float>((magnitude << (23 - FRACTION)) + ((127 - BIAS) << 23));
}

template <int FRACTION, int BIAS>
u32 narrow(float magnitude) {
  int exponent = std::max(int(std::bit_cast<u32>(magnitude) >> 23) - 127, 1 - BIAS);
  u32 steps = std::nearbyint(std::ldexp(magnitude, FRACTION - exponent));
  return ((exponent + BIAS - 1) << FRACTION) + steps;
}

inline float from_f16(u16 bits) {
  u32 magnitude = bits & 0x7FFF;
  float x = magnitude < 0x7C00 ? widen<10, 15>(magnitude) : magnitude == 0x7C00 ? INFINITY : NAN;
  return bits >> 15 ? -x : x;
}

inline u16 to_f16(float x) {
  if (x != x) return 0x7FFF;
  return std::signbit(x) << 15 | narrow<10, 15>(std::min(std::abs(x), 65536.0f));
}

inline float from_e4m3(u8 bits) {
  float x = (bits & 0x7F) == 0x7F ? NAN : widen<3, 7>(bits & 0x7F);
  return bits >> 7 ? -x : x;
}

// Saturates, as .satfinite does.
inline u8 to_e4m3(float x) {
  return x != x ? 0x7F : std::signbit(x) << 7 | narrow<3, 7>(std::min(std::abs(x), 448.0f));
}

inline float flush_subnormal(float x) {
  return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x;
}
