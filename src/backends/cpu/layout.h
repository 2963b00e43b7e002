#pragma once

// How the operands of a product lie in memory. This is the same on every instruction set.
//
// A word is 32 bits along the summed axis: one float, two int16 or four bytes. A group of words comes with a
// scale, the f32 value of one integer unit. The left operand is rows of words. The right operand is strips:
// 16 columns side by side, so that one cache line holds one word of each.

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/integers.h"
#include "formats/cache_format.h"
#include "formats/numbers.h"

namespace farspan::cpu {

union Word {
  int16_t pair[2];
  float real;
};

constexpr int64_t kStripColumns = 16;
constexpr int64_t kLineBytes = kStripColumns * sizeof(Word);

// A matrix is [4 planes, panels, groups] of strips. A panel is 64 outputs, and a group is the inputs that
// share a scale. A panel has a strip in each plane, because a core reads four long streams faster than one.
constexpr int64_t kPanelStrips = 4;
constexpr int64_t kPanelColumns = kPanelStrips * kStripColumns;
constexpr int64_t kGroupChannels = 256;  // the max; a codec may have smaller groups

// Bytes are rotated in units of so many channels. On the left, each chunk of their words follows an offset.
constexpr int64_t kRotatedChannels = 64;
constexpr int64_t kChunkWords = 8;

// The words of a strip of so many lines, with its leading line of 16 scales.
constexpr int64_t strip_size(int64_t lines) { return (1 + lines) * kStripColumns; }

// How the channels of one format lie in words and lines.
struct Geometry {
  int word_channels = 1;
  int64_t channel_unit = word_channels;  // the channels are padded with zeros to a multiple of this
  // On the right, each bundle of so many lines is stored in `stored_lines`.
  int bundle_lines = 1;
  int stored_lines = 1;
  // On the left, a row may have an offset for each chunk, and extra words at its end.
  bool left_offsets = false;
  int64_t left_extra_words = 0;
  int64_t group_channels = kGroupChannels;

  // The words that a product sums over.
  constexpr int64_t words(int64_t channels) const { return round_up(channels, channel_unit) / word_channels; }
  constexpr int64_t lines(int64_t channels) const { return words(channels) * stored_lines / bundle_lines; }
  constexpr int64_t left_words(int64_t channels) const {
    return words(channels) + (left_offsets ? words(channels) / kChunkWords : 0) + left_extra_words;
  }
  // The words between the rows of a group's left operand.
  constexpr int64_t left_stride() const { return left_words(group_channels); }
  // The words of one panel in one plane, with a scale for each `group` of inputs.
  constexpr int64_t strips_size(int64_t inputs, int64_t group) const {
    return (ceil_div(inputs, group) + lines(inputs)) * kStripColumns;
  }
};

constexpr Geometry kFloat32Geometry{};
constexpr Geometry kInt16Geometry{.word_channels = 2};
// These are int16 that fit 12 bits. The extra word holds what kernels/crossing.h needs.
constexpr Geometry kInt12Geometry{
    .word_channels = 2, .channel_unit = 8, .bundle_lines = 4, .stored_lines = 3, .left_extra_words = 1};
constexpr Geometry kInt8Geometry{.word_channels = 4,
                                 .channel_unit = kRotatedChannels,
                                 .left_offsets = true,
                                 .group_channels = kRotatedChannels};
// The values of an int8 cache are signed bytes, and are not rotated. Word j of a block has its rows 2j, 2j +
// 8, 2j + 1 and 2j + 9, which is the order that is cheapest to pack probabilities in.
constexpr Geometry kByteValueGeometry{.word_channels = 4};

struct PageGeometry {
  CacheFormat format;
  Geometry keys;
  Geometry values = keys;
};

// A page's size must be known without an instruction set, so this is not part of its codec.
constexpr auto kPageGeometries = std::to_array<PageGeometry>({
    {CacheFormat::float32, kFloat32Geometry},
    {CacheFormat::bits16, kInt16Geometry},
    {CacheFormat::bits12, kInt12Geometry},
    {CacheFormat::int8, kInt8Geometry, kByteValueGeometry},
});

// A block is the keys and values of one head for 16 neighbouring rows. A packed page is [heads, blocks].
//   keys:   one strip, whose columns are the rows
//   values: a line with each row's scale, then a strip without scales for each 16 channels, summed over rows
constexpr int64_t kBlockRows = kPackedBlockRows;
static_assert(kBlockRows == kStripColumns);

// Sizes and offsets within a block are in words.
struct BlockLayout {
  // The format is one that packs.
  constexpr BlockLayout(CacheFormat format, int64_t key_channels, int64_t value_channels)
      : key_width(key_channels),
        value_width(value_channels),
        value_strips(ceil_div(value_channels, kStripColumns)) {
    const PageGeometry& geometry = *std::ranges::find(kPageGeometries, format, &PageGeometry::format);
    key_words = geometry.keys.words(key_width);
    query_words = geometry.keys.left_words(key_width);
    value_strip_size = geometry.values.lines(kBlockRows) * kStripColumns;
    value_scales = strip_size(geometry.keys.lines(key_width));
    values = value_scales + kBlockRows;
    size = values + value_strips * value_strip_size;
  }

  int64_t key_width;
  int64_t value_width;
  int64_t value_strips;
  int64_t key_words = 0;
  int64_t query_words = 0;  // words in a rounded query, which is the left operand
  int64_t value_strip_size = 0;
  int64_t value_scales = 0;  // an offset
  int64_t values = 0;        // an offset
  int64_t size = 0;
};

// A softmax is taken, and its probabilities are rounded, over the keys of one tile, by absolute position.
constexpr int64_t kTileKeys = 256;
constexpr int64_t kTileBlocks = kTileKeys / kBlockRows;

}  // namespace farspan::cpu
