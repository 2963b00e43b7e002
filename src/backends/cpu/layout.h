#pragma once

// How the operands of a product lie in memory. This is the same on every instruction set.
//
// A word is 32 bits along the summed axis: two int16 in fixed point, or one float. A run of words comes with
// a step, the f32 value of one integer unit. The left operand is rows of words. The right operand is strips:
// 16 columns side by side, so that one line of memory holds one word of each.

#include <cstdint>

#include "core/numbers.h"

namespace farspan::cpu {

union Word {
  int16_t pair[2];
  float real;
};

constexpr int64_t kStripColumns = 16;
constexpr int64_t kLineBytes = kStripColumns * sizeof(Word);

// Words of a strip `words` deep, after its leading line of 16 steps.
constexpr int64_t strip_size(int64_t words) { return (1 + words) * kStripColumns; }

// A matrix is [panels, groups, 4 strips]: a panel is 64 outputs, and a group 256 inputs, or the last few.
// Groups of E4M3 weights are as long as their tiles.
constexpr int64_t kPanelStrips = 4;
constexpr int64_t kPanelColumns = kPanelStrips * kStripColumns;
constexpr int64_t kGroupChannels = 256;

// `depth` is the number of values in a word.
constexpr int64_t panel_size(int64_t inputs, int64_t depth, int64_t group_channels) {
  return (ceil_div(inputs, group_channels) + ceil_div(inputs, depth)) * kPanelColumns;
}

// A block is the keys and values of one head for 16 neighbouring rows. A page is [heads, blocks].
//   keys:   one strip, whose columns are the rows
//   values: a line with each row's step, then a strip without steps for each 16 channels, summed over rows
constexpr int64_t kBlockRows = kStripColumns;

struct BlockLayout {
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t depth = 0;

  constexpr int64_t key_words() const { return ceil_div(key_width, depth); }
  constexpr int64_t value_strips() const { return ceil_div(value_width, kStripColumns); }
  constexpr int64_t value_strip_size() const { return kBlockRows / depth * kStripColumns; }
  // Offsets in words.
  constexpr int64_t value_steps() const { return strip_size(key_words()); }
  constexpr int64_t values() const { return value_steps() + kBlockRows; }
  constexpr int64_t size() const { return values() + value_strips() * value_strip_size(); }
};

// A softmax is taken, and its probabilities are rounded, over the keys of one tile, by absolute position.
constexpr int64_t kTileKeys = 256;
constexpr int64_t kTileBlocks = kTileKeys / kBlockRows;

}  // namespace farspan::cpu
