#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "farspan/tensor.h"

namespace farspan {

// A track with a window keeps only its latest rows: those of the present `unit` of tokens, and `back` more.
struct Window {
  int64_t unit = 1;
  int64_t back = 0;
  // Pooled rows feed a compressor. A step takes its own from its activations, so only those that a later step
  // reads are stored. They are never rounded.
  bool pooled = false;
  int64_t min_page_rows = 1;  // the cache's layout raises it for packed pages, which hold whole blocks

  static Window of_last(int64_t rows) { return {.back = rows - 1}; }
  // The window of the unfinished group of `ratio` tokens, and the one before it if groups overlap.
  static Window of_groups(int64_t ratio, bool overlap) { return {ratio, overlap ? ratio : 0, true}; }

  // The first row that the token at `position`, or any later one, reads.
  int64_t first_row(int64_t position) const { return std::max<int64_t>(0, position / unit * unit - back); }
  bool operator==(const Window&) const = default;
};

// FP8 or FP4 codes with a power-of-two scale for each `group` channels, or one scale for the whole row where
// `group` does not divide it.
struct Coding {
  DType codes = DType::e4m3;
  int64_t group = 0;

  int64_t group_in(int64_t width) const { return group > 0 && width % group == 0 ? group : width; }
};

// A track is one kind of row that a layer keeps in the KV cache. A row has a key and a value for each head.
struct TrackSpec {
  int64_t heads = 1;
  int64_t key_width = 0;
  int64_t value_width = 0;
  // Optional f32 [heads, key_width] and [heads, value_width]; see ops/balance.h. A back end that rounds may
  // store rows divided by these. It then multiplies queries and results by them, so no caller can tell.
  Tensor key_balance{};
  Tensor value_balance{};  // with `value_in_key`, the first channels of `key_balance`

  std::string_view name{};
  bool value_in_key = false;  // the value is the key's first channels
  int64_t ratio = 1;          // tokens for each row: a power of two up to kMaxRatio
  std::optional<Window> window{};
  int64_t top_k = 0;  // if set, a query picks at most this many rows by index, and no query scans the track
  // CacheFormat::fp8 uses this coding, but keeps the key's last `uncoded_width` channels, its RoPE part, in
  // bfloat16.
  Coding coding{};
  int64_t uncoded_width = 0;

  bool is_pooled() const { return window && window->pooled; }
  // Whether the track may lie in packed pages. Those would store a value that is part of its key twice.
  bool is_packable() const {
    return value_width > 0 && !value_in_key && ratio == 1 && top_k == 0 && !is_pooled();
  }
};

constexpr int64_t kMaxRatio = 128;

}  // namespace farspan
