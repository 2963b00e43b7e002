#pragma once

// A model computes the same if one op multiplies a channel by some factor and the next op divides it again.
// Floats do not notice, but fixed point gives a row one scale, so a large channel takes the others' bits.
// A balance is a factor for each channel, mostly a power of two. Dividing one operand of a product by it, and
// multiplying the other, undoes such factors and changes no product.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace farspan {

// Returns the size of each input's weights, over that of an ordinary input's. It reads a sample of the
// outputs, or all if an input seems tiny. A size differs from 1 only as far as most of those agree, so a few
// large weights change nothing.
std::vector<float> input_weight_sizes(std::span<const Weight> parts, bool transposed = false);

// Returns the balance that multiplies a matrix's columns and divides its inputs. It is empty if no channel
// stands out. It makes the columns equally large. But where `input_sizes` are given, a channel that outweighs
// the others in the product has its excess shared between column and input. `format` is what the matrix will
// be rounded to.
std::vector<float> matrix_balance(std::span<const Weight> parts, bool transposed, const Tensor& input_sizes,
                                  WeightFormat format);

// Returns the balance that divides the cached rows [heads, width] and multiplies their readers [heads *
// group, width], given the typical sizes of both. Each takes half of an imbalance, which gives their product
// the smallest error. It also brings the cached rows near 1, within the range of float16.
std::vector<float> cache_balance(std::span<const float> cached, std::span<const float> readers,
                                 int64_t width);

// Where many heads read one cached row, so many stand for all, and the others' weights need not be read.
constexpr int64_t kSampledHeads = 4;

// RoPE mixes the two channels of a pair, so they must share a factor. This gives both the pair's size, for
// the channels [first, first + count) of each head.
struct RotatedChannels {
  int64_t width = 0;  // channels in one head
  int64_t first = 0;
  int64_t count = width;
  Rotation rotation = Rotation::half_split;
};
std::vector<float> sizes_by_pair(std::vector<float> sizes, const RotatedChannels& channels);

}  // namespace farspan
