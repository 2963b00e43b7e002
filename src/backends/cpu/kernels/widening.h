#pragma once

// These kernels widen stored rows into floats, and narrow them again. formats/numbers.h and ops/pages.h
// define the formats.

// An e4m3 code, moved into the place of an f16, is worth 2^-8 of its value.
template <DType kType>
constexpr float kCodeUnit = kType == DType::e4m3 ? 256 : 1;

// kLanes codes from channel `at` on, in units of kCodeUnit.
template <DType kType>
FARSPAN_INLINE Floats load_codes(const std::byte* row, int64_t at) {
  if constexpr (kType == DType::e4m3) {
    const Halves shifted = load_bytes(row + at) << 7;
    // The top bit of the exponent is cleared, but set for the code of NaN, whose 7 ones carry into it.
    return widen_f16(shifted ^ ((shifted + 0x80) & 0x4000));
  } else if constexpr (kType == DType::i16) {
    return to_floats(Ints(load_bf16(row + 2 * at)) >> 16);
  } else if constexpr (kType == DType::e2m1x2) {
    Ints nibbles = int32_t{load<std::conditional_t<kLanes == 4, int16_t, int32_t>>(row + at / 2)} + Ints{};
    if constexpr (kLanes == 16)
      nibbles = counting(kLaneIndices) < 8 ? nibbles : load<int32_t>(row + at / 2 + 4) + Ints{};
    nibbles >>= (counting(kLaneIndices) & 7) * 4;
    const Ints size = nibbles & 7;
    const Ints bits = size < 2 ? (size == 0 ? Ints{} : Ints(splat(0.5F))) : (size + 252) << 22;
    return Floats(bits | (nibbles & 8) << 28);
  } else {
    return load_as<kType>(row + at * size_of(kType));
  }
}

FARSPAN_INLINE float scale_at(const std::byte* scales, DType dtype, int64_t index) {
  return dtype == DType::f32 ? load<float>(scales + index * sizeof(float))
                             : from_e8m0(load<uint8_t>(scales + index));
}

template <DType kType>
void widen_stored(const StoredRows& rows, int64_t row, float* out) {
  const std::byte* codes = rows.codes[row];
  const std::byte* scales = rows.scales != nullptr ? rows.scales[row] : nullptr;
  const int64_t group = rows.group;
  for (int64_t at = 0, index = 0, width = rows.width; at < width; ++index) {
    const float scale = scales != nullptr ? scale_at(scales, rows.scale_dtype, index) : 1;
    const int64_t end = at + group;
    for (; at + kLanes <= end; at += kLanes)
      store(out + at, load_codes<kType>(codes, at) * (scale * kCodeUnit<kType>));
    if (at == end) continue;
    widen(codes + at * size_of(kType) / values_per_element(kType), kType, end - at, out + at);
    for (; at < end; ++at) out[at] *= scale;
  }
}

inline void widen_row(const StoredRows& rows, int64_t row, float* out) {
  switch (rows.dtype) {
    case DType::bf16:
      return widen_stored<DType::bf16>(rows, row, out);
    case DType::f16:
      return widen_stored<DType::f16>(rows, row, out);
    case DType::i16:
      return widen_stored<DType::i16>(rows, row, out);
    case DType::e4m3:
      return widen_stored<DType::e4m3>(rows, row, out);
    case DType::e2m1x2:
      return widen_stored<DType::e2m1x2>(rows, row, out);
    default:
      return widen_stored<DType::f32>(rows, row, out);
  }
}

inline void narrow_row(const float* x, int64_t width, DType dtype, std::byte* out) {
  int64_t at = 0;
  for (; dtype == DType::f16 && at + kLanes <= width; at += kLanes)
    store(out + 2 * at, narrow_f16(load(x + at)));
  for (; dtype == DType::bf16 && at + 2 * kLanes <= width; at += 2 * kLanes) {
    Ints halves[2];
    for (int i = 0; i < 2; ++i) {
      const Floats value = load(x + at + i * kLanes);
      const Ints bits =
          value == value ? Ints(value) : Ints{} + 0x7FC00000;  // NOLINT(misc-redundant-expression)
      halves[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    store(out + 2 * at, low_halves(halves[0], halves[1]));
  }
  narrow(x + at, width - at, dtype, out + at * size_of(dtype));
}
