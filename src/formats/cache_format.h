#pragma once

// The formats in which the KV cache holds a track. Each back end has one codec for each that it supports.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "farspan/tensor.h"

namespace farspan {

enum class CacheFormat : uint8_t { float32, bits16, bits12, int8, fp8 };

// A packed page consists of blocks of so many rows, and each key and each value has one scale.
constexpr int64_t kPackedBlockRows = 16;

// A format lies in packed pages, in row pages or in either; see ops/pages.h.
struct CacheFormatInfo {
  CacheFormat format;
  std::string_view name;  // users see it, and it enters the disk key
  bool packs;
  std::optional<DType> row_floats{};  // set if row pages hold it as plain floats
  bool coded = false;                 // row pages hold it in the track's own Coding

  constexpr bool has_row_pages() const { return row_floats || coded; }
};

// The rows are in the order of the enum.
inline constexpr auto kCacheFormats = std::to_array<CacheFormatInfo>({
    // Nothing is rounded. It suits pooled windows, and checks against another implementation.
    {.format = CacheFormat::float32, .name = "float32", .packs = true, .row_floats = DType::f32},
    // It suits any track. Packed pages hold int16 on the CPU, and float16 on a GPU.
    {.format = CacheFormat::bits16, .name = "16-bit", .packs = true, .row_floats = DType::f16},
    // It suits keys and values by head, in models without experts. Only the CPU has it.
    {.format = CacheFormat::bits12, .name = "12-bit", .packs = true},
    // Keys are rotated, and keys and values are rounded to bytes, for speed. Only the CPU has it.
    {.format = CacheFormat::int8, .name = "int8", .packs = true},
    // It suits models that were trained with a cache in FP8 or FP4.
    {.format = CacheFormat::fp8, .name = "fp8", .packs = false, .coded = true},
});

constexpr const CacheFormatInfo& format_info(CacheFormat format) {
  return kCacheFormats[static_cast<size_t>(format)];
}
constexpr std::string_view name_of(CacheFormat format) { return format_info(format).name; }

}  // namespace farspan
