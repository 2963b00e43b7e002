#include "ops/weight.h"

#include <algorithm>
#include <bit>

#include "core/integers.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

// Floats have no scales, so any block serves for them.
const WeightFormatInfo& blocks_of(DType codes) {
  return format_info(coded_format(codes).value_or(WeightFormat::float32));
}
int64_t tile_rows(DType codes) { return blocks_of(codes).block_rows; }
int64_t tile_columns(DType codes) { return blocks_of(codes).block_columns; }

// Cuts [begin, end) from an axis whose tiles are `tile` long, and that began `offset` into its first.
void slice_scales(Tensor& scales, int axis, int64_t tile, int64_t& offset, int64_t begin, int64_t end) {
  if (!scales) return;
  scales = scales.slice(axis, (offset + begin) / tile, ceil_div(offset + end, tile));
  offset = (offset + begin) % tile;
}

}  // namespace

Shape Weight::scales_shape(DType codes, int64_t outputs, int64_t inputs) {
  return {ceil_div(outputs, tile_rows(codes)), ceil_div(inputs, tile_columns(codes))};
}

Weight Weight::rows(int64_t begin, int64_t end) const {
  Weight part = *this;
  part.codes = codes.slice(0, begin, end);
  slice_scales(part.scales, 0, tile_rows(codes.dtype), part.first_row, begin, end);
  return part;
}

Weight Weight::columns(int64_t begin, int64_t end) const {
  Weight part = *this;
  part.codes = codes.slice(1, begin / values_per_element(codes.dtype), end / values_per_element(codes.dtype));
  slice_scales(part.scales, 1, tile_columns(codes.dtype), part.first_column, begin, end);
  return part;
}

// Products call this for each row of weights, so it does not divide.
const std::byte* Weight::scales_of(int64_t row) const {
  return scales.address((first_row + row) >> std::countr_zero(static_cast<uint64_t>(tile_rows(codes.dtype))));
}

void Weight::read(int64_t row, int64_t first, int64_t count, float* out) const {
  widen(codes.address(row, first / values_per_element(codes.dtype)), codes.dtype, count, out);
  if (!scales) return;
  const int64_t tile = tile_columns(codes.dtype);
  const int64_t offset = first_column + first;
  for (int64_t i = 0; i < count;) {
    const int64_t index = (offset + i) / tile;
    float scale = 0;
    widen(scales_of(row) + index * size_of(scales.dtype), scales.dtype, 1, &scale);
    for (const int64_t end = std::min(count, (index + 1) * tile - offset); i < end; ++i) out[i] *= scale;
  }
}

WeightFormat format_for(std::span<const Weight> parts, WeightFormat of_floats) {
  if (of_floats == WeightFormat::float32) return of_floats;
  for (const Weight& part : parts) {
    if (const std::optional<WeightFormat> coded = coded_format(part.codes.dtype)) return *coded;
  }
  return of_floats;
}

}  // namespace farspan
