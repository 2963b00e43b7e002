#pragma once

// How the operands of a product lie in memory. This is the same on every instruction set.
//
// A word is 32 bits along the summed axis: one float, two int16 or four bytes. A run of words comes with a
// step, the f32 value of one integer unit. The left operand is rows of words. The right operand is strips: 16
// columns side by side, so that one line of memory holds one word of each.
//
//   bits   the right operand's values
//   32     floats
//   16     int16
//   12     int16 that fit 12 bits, with each bundle of four lines stored in three
//   8      bytes, rotated; but a cache's values are int16 that fit 8 bits, with two lines stored in one

#include <cstdint>

#include "core/integers.h"
#include "formats/numbers.h"

namespace farspan::cpu {

union Word {
  int16_t pair[2];
  float real;
};

constexpr int64_t kStripColumns = 16;
constexpr int64_t kLineBytes = kStripColumns * sizeof(Word);

// Bytes are rotated in units of so many channels. On the left, each run of their words follows an offset.
constexpr int64_t kRotatedChannels = 64;
constexpr int64_t kRunWords = 8;

// That a product sums over, for so many channels.
constexpr int64_t words_of(int64_t channels, int bits) {
  if (bits == 8) return round_up(channels, kRotatedChannels) / 4;
  return bits == 12 ? round_up(channels, 8) / 2 : ceil_div(channels, 32 / bits);
}
// Beside 12 bits, one more holds what kernels/crossing.h needs.
constexpr int64_t left_words_of(int64_t channels, int bits) {
  return words_of(channels, bits) + (bits == 8 ? words_of(channels, bits) / kRunWords : bits == 12 ? 1 : 0);
}
constexpr int64_t lines_of(int64_t channels, int bits) {
  return words_of(channels, bits) * (bits == 12 ? 3 : 4) / 4;
}

// Words of a strip of so many lines, after its leading line of 16 steps.
constexpr int64_t strip_size(int64_t lines) { return (1 + lines) * kStripColumns; }

// A matrix is [4 planes, panels, groups] of strips: a panel is 64 outputs, and a group 256 inputs, or the
// last few. Groups of E4M3 weights are as long as their tiles, and those of bytes as their rotation. A panel
// has a strip in each plane, because a core reads four long streams faster than one.
constexpr int64_t kPanelStrips = 4;
constexpr int64_t kPanelColumns = kPanelStrips * kStripColumns;
constexpr int64_t kGroupChannels = 256;

constexpr int64_t group_channels_of(int bits) { return bits == 8 ? kRotatedChannels : kGroupChannels; }
// Between the rows of a group's left operand.
constexpr int64_t left_stride_of(int bits) { return left_words_of(group_channels_of(bits), bits); }
// Of one panel, in one plane.
constexpr int64_t strips_size(int64_t inputs, int bits, int64_t group_channels) {
  return (ceil_div(inputs, group_channels) + lines_of(inputs, bits)) * kStripColumns;
}

// A block is the keys and values of one head for 16 neighbouring rows. A page is [heads, blocks].
//   keys:   one strip, whose columns are the rows
//   values: a line with each row's step, then a strip without steps for each 16 channels, summed over rows
constexpr int64_t kBlockRows = kStripColumns;

struct BlockLayout {
  int64_t key_width = 0;
  int64_t value_width = 0;
  int bits = 0;

  constexpr int64_t key_words() const { return words_of(key_width, bits); }
  constexpr int64_t key_lines() const { return lines_of(key_width, bits); }
  constexpr int64_t value_strips() const { return ceil_div(value_width, kStripColumns); }
  constexpr int64_t value_strip_size() const { return kBlockRows * bits / 32 * kStripColumns; }
  // Offsets in words.
  constexpr int64_t value_steps() const { return strip_size(key_lines()); }
  constexpr int64_t values() const { return value_steps() + kBlockRows; }
  constexpr int64_t size() const { return values() + value_strips() * value_strip_size(); }
};

// A softmax is taken, and its probabilities are rounded, over the keys of one tile, by absolute position.
constexpr int64_t kTileKeys = 256;
constexpr int64_t kTileBlocks = kTileKeys / kBlockRows;

}  // namespace farspan::cpu
