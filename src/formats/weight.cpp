#include "formats/weight.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "core/dtype.h"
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

Weight::Weight(const Tensor& quantised, const Tensor& by_tile)
    : codes(quantised),
      scales(by_tile),
      outputs_(quantised.shape[0]),
      inputs_(quantised.shape[1] * values_per_element(quantised.dtype)) {}

Weight::Weight(BlockType type, const void* rows, int64_t outputs, int64_t inputs)
    : Weight(type, std::shared_ptr<const PlanarWeight>(), outputs, inputs) {
  codes = Tensor::dense(rows, DType::u8, {outputs, block_bytes(type, inputs)});
}

Weight::Weight(BlockType type, std::shared_ptr<const PlanarWeight> gathered_from, int64_t outputs,
               int64_t inputs)
    : blocks(type),
      planes(std::move(gathered_from)),
      outputs_(outputs),
      inputs_(inputs),
      blocks_{0, ceil_div(inputs, block_info(type).columns)} {}

Shape Weight::scales_shape(DType codes, int64_t outputs, int64_t inputs) {
  return {ceil_div(outputs, tile_rows(codes)), ceil_div(inputs, tile_columns(codes))};
}

int64_t Weight::bytes() const {
  if (blocks) return outputs_ * block_bytes(*blocks, block_columns());
  return outputs_ * codes.shape[1] * size_of(codes.dtype) + (scales ? scales.bytes() : 0);
}

Weight Weight::rows(int64_t begin, int64_t end) const {
  Weight part = *this;
  part.outputs_ = end - begin;
  if (planes) {
    part.first_row += begin;
  } else if (row_order) {
    part.row_order = row_order.slice(0, begin, end);
  } else {
    part.codes = codes.slice(0, begin, end);
    slice_scales(part.scales, 0, tile_rows(codes.dtype), part.first_row, begin, end);
  }
  return part;
}

Weight Weight::columns(int64_t begin, int64_t end) const {
  Weight part = *this;
  part.inputs_ = end - begin;
  if (column_order) {
    part.column_order = column_order.slice(0, begin, end);
  } else if (blocks) {
    const BlockInfo& block = block_info(*blocks);
    const Interval own{(first_column + begin) / block.columns, ceil_div(first_column + end, block.columns)};
    if (!planes) part.codes = codes.slice(1, own.begin * block.bytes, own.end * block.bytes);
    part.blocks_ = {blocks_.begin + own.begin, blocks_.begin + own.end};
    part.first_column = (first_column + begin) % block.columns;
  } else {
    part.codes =
        codes.slice(1, begin / values_per_element(codes.dtype), end / values_per_element(codes.dtype));
    slice_scales(part.scales, 1, tile_columns(codes.dtype), part.first_column, begin, end);
  }
  return part;
}

void Weight::gather(Interval rows, std::byte* out) const {
  if (planes) return planes->gather({first_row + rows.begin, first_row + rows.end}, blocks_, out);
  for (int64_t row = rows.begin; row < rows.end; ++row, out += codes.shape[1])
    std::memcpy(out, row_at(row), codes.shape[1]);
}

std::vector<Tensor> Weight::stored() const { return planes ? planes->tensors() : std::vector{codes}; }

// Products call this for each row of weights, so it does not divide.
const std::byte* Weight::scales_of(int64_t row) const {
  return scales.address((first_row + row) >> std::countr_zero(static_cast<uint64_t>(tile_rows(codes.dtype))));
}

void Weight::read(int64_t row, int64_t first, int64_t count, float* out) const {
  if (!column_order) return read_stored(row, first, count, out);
  const std::span order(column_order.at<int32_t>(first), count);
  // Where whole heads have been moved, each run of neighbours is read at once.
  constexpr int64_t kMinRun = 16;
  const auto is_break = [](int32_t column, int32_t next) { return next != column + 1; };
  const auto length = std::ranges::adjacent_find(order, is_break) - order.begin() + 1;
  if (length >= std::min(kMinRun, count)) {
    for (auto run = order.begin(); run != order.end();) {
      const auto last = std::adjacent_find(run, order.end(), is_break);
      const auto end = last == order.end() ? last : last + 1;
      read_stored(row, *run, end - run, out + (run - order.begin()));
      run = end;
    }
    return;
  }
  const auto [low, high] = std::ranges::minmax(order);
  std::vector<float> stored(high + 1 - low);
  read_stored(row, low, std::ssize(stored), stored.data());
  std::ranges::transform(order, out, [&, base = low](int32_t column) { return stored[column - base]; });
}

void Weight::read_blocks(int64_t row, int64_t first, int64_t count, float* out) const {
  const BlockInfo& block = block_info(*blocks);
  DecodedSlice slice;
  std::array<std::byte, 2 * kSliceColumns> gathered;
  for (int64_t column = first_column + first, end = column + count; column < end;) {
    const int64_t index = column / block.columns;
    const int64_t start = index * block.columns;
    const int64_t width = std::min(kSliceColumns, round_up(end - start, block.columns));
    if (planes) {
      const int64_t stored = blocks_.begin + index;
      planes->gather({first_row + row, first_row + row + 1}, {stored, stored + width / block.columns},
                     gathered.data());
    }
    decode_blocks(*blocks, planes ? gathered.data() : row_at(row) + index * block.bytes, width, slice);
    for (const int64_t stop = std::min(end, start + width); column < stop;) {
      const int64_t group = (column - start) / DecodedSlice::kGroupColumns;
      const int64_t run = std::min(stop, start + (group + 1) * DecodedSlice::kGroupColumns) - column;
      const int8_t* own = slice.codes + (column - start);
      const float scale = slice.scales[group];
      const float min = slice.mins[group];
      const float times = factor;
      for (int64_t i = 0; i < run; ++i) out[i] = (scale * static_cast<float>(own[i]) - min) * times;
      out += run;
      column += run;
    }
  }
}

void Weight::read_stored(int64_t row, int64_t first, int64_t count, float* out) const {
  if (blocks) return read_blocks(row, first, count, out);
  widen(row_at(row) + first / values_per_element(codes.dtype) * size_of(codes.dtype), codes.dtype, count,
        out);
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
