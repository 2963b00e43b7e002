#pragma once

// The number formats of formats/numbers.h on a GPU, to the bit. sm_80 has no instruction for those below 16
// bits. A function that decodes one value reads the low bits of its argument, and ignores the others.

#include "backends/cuda/device/warp_utils.h"

namespace farspan::cuda {

// A scalar format. Two e2m1 values share a byte, the first in its low half.
enum class Number : uint8_t { f32, f16, bf16, e4m3, e2m1, e8m0 };

FARSPAN_DEVICE constexpr int bits_in(Number number) {
  if (number == Number::f32) return 32;
  if (number == Number::f16 || number == Number::bf16) return 16;
  return number == Number::e2m1 ? 4 : 8;
}

// The code for NaN reads as 480. The product moves the exponent's bias, and makes subnormals normal.
FARSPAN_DEVICE float from_finite_e4m3(uint32_t code) {
  return float_of(static_cast<uint32_t>(static_cast<int32_t>(code << 24) >> 4) & 0x87F00000) * 0x1p120F;
}

// The result is not zero if any of the four bytes is the code for NaN.
FARSPAN_DEVICE uint32_t e4m3_nans(uint32_t codes) { return ((codes & 0x7F7F7F7F) + 0x01010101) & 0x80808080; }

FARSPAN_DEVICE float from_e4m3(uint32_t code) { return (code & 0x7F) == 0x7F ? NAN : from_finite_e4m3(code); }

FARSPAN_DEVICE float from_e2m1(uint32_t code) {
  return float_of(static_cast<uint32_t>(static_cast<int32_t>(code << 28) >> 6) & 0x81C00000) * 0x1p126F;
}

FARSPAN_DEVICE float from_e8m0(uint32_t code) {
  code &= 0xFF;
  return float_of(code << 23 | (code == 0 || code == 255 ? 0x400000 : 0));
}

// The functions below decode two codes to a pair of float16, the first in the low half. They only move bits,
// so a result is exactly the code's value divided by its format's factor, and may be subnormal. The code for
// NaN reads as 480.
constexpr float kE4m3PairFactor = 0x1p8F;
constexpr float kE2m1PairFactor = 0x1p14F;

// Decodes bytes i and i + 2, with i 0 or 1. This is the cheapest way where the order of the channels is free.
FARSPAN_DEVICE uint32_t e4m3_pair_apart(uint32_t codes, int i) {
  const uint32_t top = codes << (8 - 8 * i);
  return (top & 0x80008000) | (top >> 1 & 0x3F803F80);
}

// Decodes values i and i + 4, with i from 0 to 3, for the same reason.
FARSPAN_DEVICE uint32_t e2m1_pair_apart(uint32_t codes, int i) {
  const uint32_t top = codes << (12 - 4 * i);
  return (top & 0x80008000) | (top >> 3 & 0x0E000E00);
}

// Rounds to nearest, ties to even, and saturates at the largest value.
FARSPAN_DEVICE uint32_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7F;
  const uint32_t sign = bits_of(value) >> 24 & 0x80;
  const float size = fminf(fabsf(value), 448);
  // The sum's last bit is worth 2^-9, the spacing of the subnormal codes.
  if (size < 0x1p-6F) return sign | (bits_of(size + 0x1p14F) & 0xF);
  const uint32_t bits = bits_of(size) - (120U << 23);
  return sign | (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
}

// Rounds to nearest, ties to even, and saturates. NaN becomes a zero.
FARSPAN_DEVICE uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  return (bits_of(value) >> 28 & 8) + (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
         (size > 2.5F) + (size >= 3.5F) + (size > 5);
}

// `value` must be a power of two, or NaN.
FARSPAN_DEVICE uint32_t to_e8m0(float value) { return bits_of(value) >> 23 & 0xFF; }

FARSPAN_DEVICE float decode(Number number, uint32_t code) {
  if (number == Number::f32) return float_of(code);
  if (number == Number::f16) return unpack(Half::f16, static_cast<uint16_t>(code));
  if (number == Number::bf16) return unpack(Half::bf16, static_cast<uint16_t>(code));
  if (number == Number::e4m3) return from_e4m3(code);
  return number == Number::e2m1 ? from_e2m1(code) : from_e8m0(code);
}

// A GPU's own conversions give other NaNs than the host's.
FARSPAN_DEVICE uint32_t encode(Number number, float value) {
  if (number == Number::f32) return bits_of(value);
  if (number == Number::f16) return std::isnan(value) ? 0x7E00 : pack(Half::f16, value, 0);
  if (number == Number::bf16) return std::isnan(value) ? 0x7FC0 : pack(Half::bf16, value, 0);
  if (number == Number::e4m3) return to_e4m3(value);
  return number == Number::e2m1 ? to_e2m1(value) : to_e8m0(value);
}

// These load and store the low `count` bytes of a word, up to 4, at any address.
FARSPAN_DEVICE uint32_t load_bytes(const char* from, int count) {
  uint32_t word = 0;
  FARSPAN_UNROLL
  for (int i = 0; i < 4; ++i) word |= i < count ? uint32_t{static_cast<uint8_t>(from[i])} << 8 * i : 0;
  return word;
}

FARSPAN_DEVICE void store_bytes(uint32_t word, char* to, int count) {
  FARSPAN_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i < count) to[i] = static_cast<char>(word >> 8 * i);
  }
}

// Decodes value i of an array that is aligned to a value's size.
FARSPAN_DEVICE float load_number(Number number, const char* data, int i) {
  const int bits = bits_in(number);
  if (bits == 32) return reinterpret_cast<const float*>(data)[i];
  if (bits == 16) return decode(number, reinterpret_cast<const uint16_t*>(data)[i]);
  const auto* bytes = reinterpret_cast<const uint8_t*>(data);
  return bits == 8 ? decode(number, bytes[i]) : from_e2m1(bytes[i / 2] >> (i % 2 * 4));
}

}  // namespace farspan::cuda
