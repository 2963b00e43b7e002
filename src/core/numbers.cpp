#include "core/numbers.h"

#include <cmath>
#include <cstring>

#include "core/error.h"

namespace farspan {

float from_f16(uint16_t bits) {
  // The product moves the exponent's bias and makes subnormals normal.
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  const bool finite = (bits & 0x7C00) != 0x7C00;
  const float size =
      finite ? std::bit_cast<float>(shifted) * 0x1p112F : std::bit_cast<float>(shifted | 0x7F800000);
  return (bits & 0x8000) != 0 ? -size : size;
}

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

uint16_t to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float size = std::fabs(value);
  if (std::isnan(value)) return 0x7E00;
  if (size >= 65520.0F) return static_cast<uint16_t>(sign | 0x7C00);
  if (size < 0x1p-14F) return static_cast<uint16_t>(sign | std::lrint(size * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112U << 23);
  return static_cast<uint16_t>(sign | ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13));
}

void widen(const void* source, DType dtype, int64_t count, float* out) {
  FARSPAN_INVARIANT(is_float(dtype));
  if (dtype == DType::f32) {
    std::memcpy(out, source, count * sizeof(float));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(source) + 2 * i, 2);
    out[i] = dtype == DType::bf16 ? from_bf16(bits) : from_f16(bits);
  }
}

void narrow(const float* source, int64_t count, DType dtype, void* out) {
  FARSPAN_INVARIANT(is_float(dtype));
  if (dtype == DType::f32) {
    std::memcpy(out, source, count * sizeof(float));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    const uint16_t bits = dtype == DType::bf16 ? to_bf16(source[i]) : to_f16(source[i]);
    std::memcpy(static_cast<std::byte*>(out) + 2 * i, &bits, 2);
  }
}

}  // namespace farspan
