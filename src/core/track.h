#pragma once

#include <algorithm>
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
  int64_t min_page_rows = 1;  // the cache's layout raises it for packed pages, which hold whole blocks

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

  bool is_pooled() const { return window && window->pooled; }
  // Whether the track may lie in packed pages. Those would store a value that is part of its key twice.
  bool is_packable() const {
    return value_width > 0 && !value_in_key && ratio == 1 && top_k == 0 && !is_pooled();
  }
};

constexpr int64_t kLargestRatio = 128;

}  // namespace farspan
