#pragma once

// Scalar definitions of the number formats.

#include <bit>
#include <cstdint>
#include <span>

#include "farspan/tensor.h"

namespace farspan {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
float from_f16(uint16_t bits);
float from_e4m3(uint8_t code);
float from_e2m1(uint8_t code);
inline float from_e8m0(uint8_t code) {
  return std::bit_cast<float>(uint32_t{code} << 23 | (code == 0 || code == 255 ? 0x400000U : 0));
}

// These round to nearest, ties to even. E4M3 and E2M1 saturate at their largest value.
uint16_t to_bf16(float value);
uint16_t to_f16(float value);
uint8_t to_e4m3(float value);
uint8_t to_e2m1(float value);

// Returns whether no value is a NaN or an infinity.
bool all_finite(std::span<const float> values);
bool has_e4m3_nan(std::span<const std::byte> codes);

// These convert `count` values of any dtype but i32, i64 and u8, at any alignment. e8m0 takes powers of two
// only.
void widen(const void* source, DType dtype, int64_t count, float* out);
void narrow(const float* source, int64_t count, DType dtype, void* out);

}  // namespace farspan
