#pragma once

#include <cstdint>
#include <span>

#include "farspan/tensor.h"
#include "formats/weight_format.h"

namespace farspan {

// A matrix [outputs, inputs] as a checkpoint holds it, at any alignment: floats, or codes times scales.
struct Weight {
  Weight() = default;
  Weight(const Tensor& floats) : codes(floats) {}  // NOLINT(google-explicit-constructor)
  Weight(const Tensor& quantised, const Tensor& by_tile) : codes(quantised), scales(by_tile) {}

  // Returns the shape of the scales of a matrix with these codes and sizes.
  static Shape scales_shape(DType codes, int64_t outputs, int64_t inputs);

  int64_t outputs() const { return codes.shape[0]; }
  int64_t inputs() const { return codes.shape[1] * values_per_element(codes.dtype); }
  int64_t bytes() const { return codes.bytes() + (scales ? scales.bytes() : 0); }

  Weight rows(int64_t begin, int64_t end) const;
  // With e2m1x2 both bounds are even.
  Weight columns(int64_t begin, int64_t end) const;

  // Returns the scales of the tiles that a row crosses.
  const std::byte* scales_of(int64_t row) const;
  // Reads the values of `count` columns from `first` on, which is even.
  void read(int64_t row, int64_t first, int64_t count, float* out) const;

  Tensor codes{};   // a float format, e4m3 or e2m1x2
  Tensor scales{};  // a float format or e8m0; with e2m1x2 the latter
  // Where the matrix begins within its first tile.
  int64_t first_row = 0;
  int64_t first_column = 0;
};

// The format of a matrix made of `parts`, in a model whose floats are held in `of_floats`. Codes stay codes,
// unless nothing may be rounded.
WeightFormat format_for(std::span<const Weight> parts, WeightFormat of_floats);

}  // namespace farspan
