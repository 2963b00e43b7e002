#include "formats/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace farspan {
namespace {

constexpr std::array<float, 8> kE2m1Sizes{0, 0.5, 1, 1.5, 2, 3, 4, 6};

// The value must be within the result's range. The sum's last bit is worth 1.
int16_t to_i16(float value) { return static_cast<int16_t>(std::bit_cast<uint32_t>(value + 0x1.8p23F)); }

template <class Code, class Convert>
void decode(const void* source, int64_t count, float* out, Convert convert) {
  for (int64_t i = 0; i < count; ++i) {
    Code code{};
    std::memcpy(&code, static_cast<const std::byte*>(source) + i * sizeof code, sizeof code);
    out[i] = convert(code);
  }
}

template <class Convert>
void encode(const float* source, int64_t count, void* out, Convert convert) {
  for (int64_t i = 0; i < count; ++i) {
    const auto code = convert(source[i]);
    std::memcpy(static_cast<std::byte*>(out) + i * sizeof code, &code, sizeof code);
  }
}

}  // namespace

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

float from_e4m3(uint8_t code) {
  if ((code & 0x7F) == 0x7F) return NAN;
  return from_f16(static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7)) * 256;
}

float from_e2m1(uint8_t code) {
  const float size = kE2m1Sizes[code & 7];
  return (code & 8) != 0 ? -size : size;
}

uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7F;
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80;
  const float size = std::min(std::fabs(value), 448.0F);
  // The sum's last bit is worth 2^-9, the spacing of the subnormal codes.
  if (size < 0x1p-6F) return static_cast<uint8_t>(sign | (std::bit_cast<uint32_t>(size + 0x1p14F) & 0xF));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (120U << 23);
  return static_cast<uint8_t>(sign | ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20));
}

uint8_t to_e2m1(float value) {
  const float size = std::fabs(value);
  int code = std::signbit(value) ? 8 : 0;
  for (size_t below = 0; below < 7; ++below) {
    const float middle = (kE2m1Sizes[below] + kE2m1Sizes[below + 1]) / 2;
    code += int{below % 2 == 0 ? size > middle : size >= middle};
  }
  return static_cast<uint8_t>(code);
}

// In the next two functions, only a field of all ones carries into the sign bit. The loops have no exit, so
// that they become vector code.
bool all_finite(std::span<const float> values) {
  uint32_t carries = 0;
  for (const float value : values) carries |= (std::bit_cast<uint32_t>(value) & 0x7F800000) + 0x800000;
  return carries >> 31 == 0;
}

bool has_e4m3_nan(std::span<const std::byte> codes) {
  uint8_t carries = 0;
  for (const std::byte code : codes) carries |= (static_cast<uint8_t>(code) & 0x7F) + 1;
  return carries >> 7 != 0;
}

void widen(const void* source, DType dtype, int64_t count, float* out) {
  const auto* bytes = static_cast<const uint8_t*>(source);
  switch (dtype) {
    case DType::f32:
      return decode<float>(source, count, out, [](float value) { return value; });
    case DType::f16:
      return decode<uint16_t>(source, count, out, from_f16);
    case DType::bf16:
      return decode<uint16_t>(source, count, out, [](uint16_t bits) { return from_bf16(bits); });
    case DType::i16:
      return decode<int16_t>(source, count, out, [](int16_t code) { return static_cast<float>(code); });
    case DType::e4m3:
      return decode<uint8_t>(source, count, out, [](uint8_t code) { return from_e4m3(code); });
    case DType::e8m0:
      return decode<uint8_t>(source, count, out, from_e8m0);
    default:
      FARSPAN_INVARIANT(dtype == DType::e2m1x2);
      for (int64_t i = 0; i < count; ++i) out[i] = from_e2m1(bytes[i / 2] >> (i % 2 * 4));
  }
}

void narrow(const float* source, int64_t count, DType dtype, void* out) {
  auto* bytes = static_cast<uint8_t*>(out);
  switch (dtype) {
    case DType::f32:
      return encode(source, count, out, [](float value) { return value; });
    case DType::f16:
      return encode(source, count, out, to_f16);
    case DType::bf16:
      return encode(source, count, out, to_bf16);
    case DType::i16:
      return encode(source, count, out, to_i16);
    case DType::e4m3:
      return encode(source, count, out, to_e4m3);
    case DType::e8m0:
      return encode(source, count, out,
                    [](float value) { return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23); });
    default:
      FARSPAN_INVARIANT(dtype == DType::e2m1x2 && count % 2 == 0);
      for (int64_t i = 0; i < count; i += 2) bytes[i / 2] = to_e2m1(source[i]) | to_e2m1(source[i + 1]) << 4;
  }
}

}  // namespace farspan
