#pragma once

// The two ways in which rows of keys and values lie in pages.

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>

#include "core/dtype.h"
#include "core/track.h"
#include "farspan/tensor.h"
#include "formats/cache_format.h"

namespace farspan {

// Packed pages are in the layout of the back end that writes and reads them, so that a scan is one pass over
// memory.
struct PackedPages {
  TrackSpec spec;
  std::byte* data = nullptr;
  int64_t page_rows = 0;   // a power of two, at least kPackedBlockRows
  int64_t page_bytes = 0;  // the size of one page, from PageRules::packed_bytes
  CacheFormat format = CacheFormat::bits16;
};

// How one kind of back end lays out pages. It is plain data, so a plan needs no back end to size a cache.
struct PageRules {
  int64_t (*packed_bytes)(const TrackSpec& spec, CacheFormat format, int64_t page_rows) = nullptr;
  // In row pages the scales of a head's keys follow its values, whose codes then start at a whole word, as a
  // GPU's copies need.
  bool key_scales_last = false;
};

// How a scale follows from the largest magnitude of its group: it maps that to the largest code, or it is the
// next power of two, as in DeepSeek's code.
enum class Scaling : uint8_t { exact, power_of_two };

// A range of the channels of each row. A value is its code times the scale of its group, if there are scales.
struct Channels {
  Tensor codes{};   // [P, B, heads, n] of a float format, i16, e4m3 or e2m1x2; the last axis is contiguous
  Tensor scales{};  // optional f32 or e8m0 [P, B, heads, groups], also with a contiguous last axis
  Scaling scaling = Scaling::power_of_two;

  explicit operator bool() const { return static_cast<bool>(codes); }
  int64_t width() const { return codes ? codes.shape[3] * values_per_element(codes.dtype) : 0; }
  int64_t group() const { return scales ? width() / scales.shape[3] : width(); }
};

// Row pages hold one row after another in any format, so that single rows can be picked out, and callers'
// memory read in place.
struct RowPages {
  Channels key;
  Channels key_rope{};  // optional: the key's last channels, its RoPE part, in a format of their own
  Channels value{};     // if absent, the value is the first `value_width` channels of the key
  int64_t value_width = 0;
  Tensor key_balance{};  // the two balances mean what they do in TrackSpec
  Tensor value_balance{};

  int64_t page_rows() const { return key.codes.shape[1]; }
};

using Pages = std::variant<PackedPages, RowPages>;

// Only the result's heads, widths and balances are sure to be set.
TrackSpec spec_of(const Pages& pages);

struct RowSlot {
  int64_t page = 0;
  int64_t slot = 0;
};

// These three define the formats of row pages. A group that is not finite gets NaN, and then reads as NaN
// throughout.
float scale_for(DType codes, Scaling scaling, std::span<const float> group);
void read_channels(const Channels& channels, RowSlot place, int64_t head, float* out);
void write_channels(const Channels& channels, RowSlot place, int64_t head, const float* values);

}  // namespace farspan
