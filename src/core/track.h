#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "farspan/tensor.h"

namespace farspan {

// The latest rows of a track, which are all that it keeps.
struct Window {
  int64_t unit = 1;
  int64_t back = 0;
  // A step takes its own rows from its activations, so only those that a later step reads are stored. They
  // are never rounded.
  bool pooled = false;

  static Window of_last(int64_t rows) { return {.back = rows - 1}; }
  // The unfinished group of `ratio` tokens, and the one before it if groups overlap.
  static Window of_groups(int64_t ratio, bool overlap) { return {ratio, overlap ? ratio : 0, true}; }

  // The first row that the token at `position`, or any later one, reads.
  int64_t first_row(int64_t position) const { return std::max<int64_t>(0, position / unit * unit - back); }
  bool operator==(const Window&) const = default;
};

// Codes with a power of two for each `group` channels, or one for all where that does not divide them.
struct Coding {
  DType codes = DType::e4m3;
  int64_t group = 0;

  int64_t group_in(int64_t width) const { return group > 0 && width % group == 0 ? group : width; }
};

enum class CacheFormat : uint8_t { float32, bits16, fp8, bits12, int8 };  // the last two are of packed pages

constexpr std::string_view name_of(CacheFormat format) {
  return std::array{"float32", "16-bit", "fp8", "12-bit", "int8"}[static_cast<size_t>(format)];
}

// What a model keeps in one layer: rows of a key and a value per head.
struct TrackSpec {
  int64_t heads = 1;
  int64_t key_width = 0;
  int64_t value_width = 0;
  // Optional f32 [heads, key_width] and [heads, value_width]; see ops/balance.h. A back end that rounds may
  // store rows divided by these. It then multiplies queries and results by them, so no caller can tell.
  Tensor key_balance{};
  Tensor value_balance{};  // of a value that is part of the key, the same part of the key's

  std::string_view name{};
  bool value_in_key = false;  // the value is the key's first channels
  int64_t ratio = 1;          // tokens for each row: a power of two up to kLargestRatio
  std::optional<Window> window{};
  int64_t top_k = 0;  // if set, a query picks at most so many rows by index, and none scans them
  // In CacheFormat::fp8: the coding, and how many last channels of the key stay bfloat16.
  Coding coding{};
  int64_t uncoded_width = 0;

  // Whether it may lie in a back end's own layout. That would store a value that is part of its key twice.
  bool is_packable() const { return value_width > 0 && !value_in_key && ratio == 1 && top_k == 0 && !window; }
};

constexpr int64_t kLargestRatio = 128;

}  // namespace farspan
