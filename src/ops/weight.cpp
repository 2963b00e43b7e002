#include "ops/weight.h"

#include <algorithm>

#include "core/integers.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

int64_t tile_rows(DType codes) { return codes == DType::e4m3 ? kE4m3Tile : 1; }
int64_t tile_columns(DType codes) { return codes == DType::e4m3 ? kE4m3Tile : kE2m1Columns; }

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

const std::byte* Weight::scales_of(int64_t row) const {
  return scales.address(codes.dtype == DType::e4m3 ? (first_row + row) / kE4m3Tile : row);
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

}  // namespace farspan
