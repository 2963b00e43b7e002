#pragma once

// Scalar definitions of the number formats, and integer helpers.

#include <bit>
#include <cstdint>

#include "farspan/tensor.h"

namespace farspan {

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
float from_f16(uint16_t bits);

// Both round to nearest, ties to even.
uint16_t to_bf16(float value);
uint16_t to_f16(float value);

// `count` values of a float format, at any alignment.
void widen(const void* source, DType dtype, int64_t count, float* out);
void narrow(const float* source, int64_t count, DType dtype, void* out);

}  // namespace farspan
