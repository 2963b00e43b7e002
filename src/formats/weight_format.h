#pragma once

// The formats in which a back end holds a matrix. Each back end has one codec for each that it supports.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "farspan/tensor.h"

namespace farspan {

enum class WeightFormat : uint8_t { float32, bits16, bits12, int8, fp8, fp4 };

constexpr int64_t kE4m3Tile = 128;    // rows and columns that share a scale
constexpr int64_t kE2m1Columns = 32;  // columns of one row that share a scale

// A weight is its code times the scale of its block. Blocks at the edges of a matrix may be partial.
struct WeightFormatInfo {
  WeightFormat format;
  std::string_view name;
  int bits;            // bits in one code
  int64_t block_rows;  // a power of two
  int64_t block_columns;
  int64_t scale_bytes;
  // Set for a coded format, which stays as the checkpoint has it. The others are made from floats on loading.
  std::optional<DType> codes{};
};

// The rows are in the order of the enum.
inline constexpr auto kWeightFormats = std::to_array<WeightFormatInfo>({
    // Nothing is rounded. It suits routers, and checks against another implementation.
    {WeightFormat::float32, "float32", 32, 1, 256, 4},
    // It suits any float checkpoint. The CPU holds int16, and a GPU float16.
    {WeightFormat::bits16, "16-bit", 16, 1, 256, 4},
    // It suits bfloat16 checkpoints, most of whose values it holds exactly. Only the CPU has it.
    {WeightFormat::bits12, "12-bit", 12, 1, 256, 4},
    // Weights and activations are rotated and rounded to bytes, for speed. Only the CPU has it.
    {WeightFormat::int8, "int8", 8, 1, 64, 4},
    // These two are the formats of DeepSeek's checkpoints.
    {WeightFormat::fp8, "fp8", 8, kE4m3Tile, kE4m3Tile, 4, DType::e4m3},
    {WeightFormat::fp4, "fp4", 4, 1, kE2m1Columns, 1, DType::e2m1x2},
});

constexpr const WeightFormatInfo& format_info(WeightFormat format) {
  return kWeightFormats[static_cast<size_t>(format)];
}
constexpr std::string_view name_of(WeightFormat format) { return format_info(format).name; }
constexpr bool is_coded(WeightFormat format) { return format_info(format).codes.has_value(); }

// The format of a checkpoint's tensor of this dtype. Unset for floats.
constexpr std::optional<WeightFormat> coded_format(DType codes) {
  for (const WeightFormatInfo& info : kWeightFormats) {
    if (info.codes == codes) return info.format;
  }
  return std::nullopt;
}

// The bytes of so many weights on any back end, without padding.
constexpr int64_t code_bytes(WeightFormat format, int64_t weights) {
  return weights * format_info(format).bits / 8;
}
constexpr int64_t scale_bytes(WeightFormat format, int64_t weights) {
  const WeightFormatInfo& info = format_info(format);
  return weights * info.scale_bytes / (info.block_rows * info.block_columns);
}

}  // namespace farspan
