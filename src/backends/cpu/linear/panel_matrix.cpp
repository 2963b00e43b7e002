#include "backends/cpu/linear/panel_matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/dtype.h"
#include "ops/balance.h"

namespace farspan::cpu {
namespace {

// The checkpoint's pages are given back after about so many bytes, which bounds what loading holds twice.
constexpr int64_t kPackingChunkBytes = int64_t{32} << 20;

// The kernels of a coded format need whole tiles of one dtype. Other codes are widened, and packed in 16
// bits.
WeightFormat readable_format(const MatrixSource& source) {
  const WeightFormat format = format_for(source.parts, source.format);
  const auto is_readable = [&](const Weight& part) {
    return part.codes.dtype == format_info(format).codes && part.first_column == 0 &&
           part.scales.dtype == source.parts[0].scales.dtype;
  };
  const bool in_place = !source.transposed && std::ranges::all_of(source.parts, is_readable);
  return in_place || !is_coded(format) ? format : WeightFormat::bits16;
}

bool is_quantised(const MatrixSource& source) {
  return std::ranges::any_of(source.parts, &Weight::is_quantised);
}

bool is_kept(const MatrixSource& source, Packing packing) {
  if (source.transposed) return true;
  if (is_quantised(source)) return false;
  return packing != Packing::at_each_use && (source.use != Use::seldom || packing == Packing::at_load);
}

}  // namespace

PanelMatrix::PanelMatrix(const MatrixSource& source, Context& context, Packing packing)
    : codec_(&context.matrix_codec(readable_format(source))),
      parts_(source.parts),
      kept_(is_kept(source, packing)),
      transposed_(source.transposed),
      input_sizes_(source.input_sizes),
      done_with_(source.done_with) {
  inputs = parts_[0].inputs();
  for (const Weight& part : parts_) outputs += part.outputs();
  if (transposed_) std::swap(inputs, outputs);
  if (source.bias) {
    bias_.resize(panels() * kPanelColumns);
    std::copy_n(source.bias.at<float>(), outputs, bias_.begin());
  }
}

int64_t PanelMatrix::product_bytes() const {
  if (kept_) return panels() * panel_words() * int64_t{sizeof(Word)};
  int64_t stored = 0;
  for (const Weight& part : parts_) stored += part.bytes();
  return stored;
}

void PanelMatrix::settle(Context& context) const {
  if (settled_) return;
  if (!kept_) place_in_file(context);
  if (codec_->has_nan != nullptr) mark_nan_codes(context);
  if (codec_->balances) {
    input_factors_ = column_factors_ = matrix_balance(parts_, transposed_, input_sizes_, codec_->format);
    for (float& factor : input_factors_) factor = 1 / factor;
  }
  if (kept_ || codec_->max_spread > 0) {
    Arena::Scope attempt(context.weights);
    const WeightSpread spread = pack_all(context);
    settled_ = !(spread.peaks > codec_->max_spread * spread.means);
    if (settled_) return attempt.keep();
    codec_ = &context.matrix_codec(WeightFormat::bits16);
  }
  if (kept_) pack_all(context);
  settled_ = true;
}

// The kernels read the code for NaN as a number. An output that has one gets NaN for its bias instead.
void PanelMatrix::mark_nan_codes(Context& context) const {
  std::vector<float> nans(outputs);
  context.pool.for_each(outputs, inputs / 4, [&](int64_t output) {
    const auto [part, index] = row_of(output);
    if (codec_->has_nan({part->codes.address(index), static_cast<size_t>(part->codes.shape[1])}))
      nans[output] = NAN;
  });
  if (all_finite(nans)) return;
  bias_.resize(panels() * kPanelColumns);
  for (int64_t output = 0; output < outputs; ++output) bias_[output] += nans[output];
}

// A matrix that is not kept is packed only to be measured.
WeightSpread PanelMatrix::pack_all(Context& context) const {
  std::vector<WeightSpread> spreads(panels());
  const Arena::Scope scope(context.scratch);
  Word* scratch = context.scratch.array<Word>(kept_ ? 0 : context.pool.threads() * panel_words());
  if (kept_)
    packed_ =
        reinterpret_cast<Word*>(context.weight_memory(kPanelStrips * plane_words() * int64_t{sizeof(Word)}));
  const int64_t chunk =
      std::max<int64_t>(context.pool.threads(), kPackingChunkBytes / (product_bytes() / panels()));
  for (int64_t first = 0; first < panels(); first += chunk) {
    context.pool.run(std::min(chunk, panels() - first), Schedule::in_ranges, [&](int64_t task, int worker) {
      const int64_t panel = first + task;
      const Interval columns = Interval{panel, panel + 1} * kPanelColumns;
      if (!kept_)
        return pack_strips(columns, scratch + worker * panel_words(), strip_words(), &spreads[panel]);
      const auto placed = context.place(panel, panels());
      pack_strips(columns, packed_ + panel * strip_words(), plane_words(), &spreads[panel]);
    });
    if (kept_ && !transposed_ && done_with_)
      for_each_part(first * kPanelColumns, (first + chunk) * kPanelColumns, done_with_);
  }
  WeightSpread total;
  for (const WeightSpread& spread : spreads) total += spread;
  return total;
}

void PanelMatrix::place_in_file(Context& context) const {
  context.place_in_file(outputs, [&](Interval rows, const auto& add) {
    for_each_part(rows.begin, rows.end, [&](const Tensor& codes) {
      if (codes && codes.is_dense()) add(codes.address(0), codes.bytes());
    });
  });
}

// Visits the codes of some outputs, in each part that has any.
void PanelMatrix::for_each_part(int64_t begin, int64_t end, FunctionRef<void(const Tensor&)> visit) const {
  for (const Weight& part : parts_) {
    if (begin < part.outputs() && end > 0)
      visit(part.rows(std::max<int64_t>(begin, 0), std::min(end, part.outputs())).codes);
    begin -= part.outputs();
    end -= part.outputs();
  }
}

Submatrix::Rounder PanelMatrix::rounder() const {
  const RowRounder own = codec_->round_for_codes != nullptr ? codec_->round_for_codes : codec_->round_row;
  return input_factors_.empty() ? reinterpret_cast<Rounder>(own) : nullptr;
}

LeftRows PanelMatrix::make_left(Arena& scratch, int64_t rows) const {
  const int64_t slots = ceil_div(inputs, codec_->group_channels) * rows;
  return {scratch.array<Word>(slots * left_stride(rows)), scratch.array<float>(slots), rows};
}

void PanelMatrix::round_row(const float* x, Interval channels, const LeftRows& left, int64_t row) const {
  const RowRounder round = reads_codes(left.rows) ? codec_->round_for_codes : codec_->round_row;
  const int64_t slot = channels.begin / codec_->group_channels * left.rows;
  round(x + channels.begin, channels.size(),
        input_factors_.empty() ? nullptr : &input_factors_[channels.begin],
        {left.words + slot * left_stride(left.rows), left.scales + slot, left.rows}, row);
}

void PanelMatrix::multiply(Interval columns, PanelProduct product, Word* scratch) const {
  product.inputs = inputs;
  product.group_channels = codec_->group_channels;
  product.bias = bias_.empty() ? nullptr : &bias_[columns.begin];
  product.out += columns.begin;
  product.columns = columns.size();
  if (reads_codes(product.left.rows)) return codec_->multiply_codes(coded_rows(columns.begin), product);
  if (packed_ != nullptr) {
    product.plane_stride = plane_words();
    product.panel = packed_ + columns.begin / kPanelColumns * strip_words() +
                    columns.begin % kPanelColumns / kStripColumns * product.plane_stride;
  } else {
    product.plane_stride = strip_words();
    pack_strips(columns, scratch, product.plane_stride);
    product.panel = scratch;
  }
  codec_->multiply_panel(product);
}

// Columns past the last repeat it, and are never stored.
PanelMatrix::Row PanelMatrix::row_of(int64_t column) const {
  Row row{parts_.data(), std::min(column, outputs - 1)};
  for (; row.index >= row.part->outputs(); ++row.part) row.index -= row.part->outputs();
  return row;
}

CodedRows PanelMatrix::coded_rows(int64_t first_column) const {
  const Weight& any = parts_[0];
  const int tile_shift = std::countr_zero(static_cast<uint64_t>(format_info(codec_->format).block_rows));
  CodedRows rows{any.scales.dtype,
                 inputs,
                 any.codes.strides[0],
                 any.scales.strides[0] * size_of(any.scales.dtype),
                 {},
                 {}};
  for (int64_t column = 0; column < kPanelColumns;) {
    const auto [part, first] = row_of(first_column + column);
    const int64_t end = std::min(part->outputs(), first + kPanelColumns - column);
    const std::byte* codes = part->codes.address();
    const std::byte* scales = part->scales.address();
    const int64_t codes_stride = part->codes.strides[0];
    const int64_t scales_stride = part->scales.strides[0] * size_of(rows.scale_dtype);
    for (int64_t index = first; index < end; ++index, ++column) {
      rows.codes[column] = codes + index * codes_stride;
      rows.scales[column] = scales + ((part->first_row + index) >> tile_shift) * scales_stride;
    }
  }
  return rows;
}

// A tile of many rows may read the strips after the last, into sums that it never stores.
void PanelMatrix::pack_strips(Interval columns, Word* out, int64_t plane_stride, WeightSpread* spread) const {
  const int64_t end = columns.end < outputs ? columns.end : round_up(columns.end, kPanelColumns);
  if (codec_->pack_codes != nullptr) {
    const CodedRows rows = coded_rows(columns.begin);
    for (int64_t column = 0; column < end - columns.begin; column += kStripColumns, out += plane_stride)
      codec_->pack_codes(rows, column, out);
    return;
  }
  for (int64_t column = columns.begin; column < end; column += kStripColumns, out += plane_stride)
    pack_floats(column, out, spread);
}

void PanelMatrix::read_strip(int64_t column, int64_t channel, int64_t width, WideStrip& out) const {
  for (int64_t i = 0; i < kStripColumns && !transposed_; ++i) {
    const auto [part, index] = row_of(column + i);
    part->read(index, channel, width, out[i].data());
  }
  for (int64_t row = 0; row < width && transposed_; ++row) {
    std::array<float, kStripColumns> across{};
    if (column < outputs)
      parts_[0].read(channel + row, column, std::min(kStripColumns, outputs - column), across.data());
    for (int64_t i = 0; i < kStripColumns; ++i) out[i][row] = across[i];
  }
}

void PanelMatrix::pack_floats(int64_t first, Word* out, WeightSpread* spread) const {
  std::array<Row, kStripColumns> rows{};
  for (int64_t column = 0; column < kStripColumns; ++column)
    rows[column] = row_of(transposed_ ? 0 : first + column);
  const DType dtype = rows[0].part->codes.dtype;
  const bool in_place = !transposed_ && is_float(dtype) && std::ranges::all_of(rows, [&](const Row& row) {
    return row.part->codes.dtype == dtype && !row.part->blocks && !row.part->column_order;
  });

  for (int64_t channel = 0; channel < inputs; channel += codec_->group_channels) {
    const int64_t width = std::min(codec_->group_channels, inputs - channel);
    std::array<const std::byte*, kStripColumns> starts{};
    WideStrip widened;
    if (!in_place) read_strip(first, channel, width, widened);
    for (int64_t column = 0; column < kStripColumns; ++column) {
      const auto [part, index] = rows[column];
      starts[column] = in_place ? part->row_at(index) + channel * size_of(dtype)
                                : reinterpret_cast<std::byte*>(widened[column].data());
    }
    codec_->pack_floats(starts.data(), in_place ? dtype : DType::f32, width,
                        column_factors_.empty() ? nullptr : &column_factors_[channel], out, spread);
    out += strip_size(codec_->geometry.lines(width));
  }
}

}  // namespace farspan::cpu
