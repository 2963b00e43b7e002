#include "backends/cpu/linear/block_matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace farspan::cpu {
namespace {

const BlockCodec& codec_for(const MatrixSource& source, const KernelTable& table) {
  const BlockType type = *source.parts[0].blocks;
  const auto& codecs = rounds_to_bytes(source.activations, type) ? table.blocks8 : table.blocks16;
  return codecs[static_cast<size_t>(type)];
}

std::span<const int32_t> indices_of(const Tensor& order) {
  return {order.at<int32_t>(), static_cast<size_t>(order.shape[0])};
}

// Returns the greatest length that cuts `order` into runs of neighbours.
int64_t run_length(std::span<const int32_t> order) {
  int64_t length = std::ssize(order);
  for (int64_t i = 1; i < std::ssize(order) && length > 1; ++i) {
    if (order[i] != order[i - 1] + 1) length = std::gcd(length, i);
  }
  return length;
}

// Whether each panel's rows are stored together and in order. Only the last panel is kept from reading past
// its end, so no row may be stored after it.
bool has_whole_panels(std::span<const int32_t> order) {
  return run_length(order) % kPanelColumns == 0 && order.back() == std::ranges::max(order);
}

}  // namespace

BlockMatrix::BlockMatrix(const MatrixSource& source, Context& context, Packing packing)
    : codec_(codec_for(source, context.table)),
      columns_(source.parts[0].block_columns()),
      stored_{.type = *source.parts[0].blocks, .factor = source.parts[0].factor},
      arranges_inputs_(source.parts[0].column_order || columns_ != source.parts[0].inputs()),
      weight_(source.parts[0]),
      row_bytes_(block_bytes(*weight_.blocks, columns_)) {
  inputs = weight_.inputs();
  outputs = weight_.outputs();
  if (source.bias) bias_.assign(source.bias.at<float>(), source.bias.at<float>() + outputs);
  if (weight_.column_order) column_run_ = run_length(indices_of(weight_.column_order));
  const bool in_panels = !weight_.row_order || has_whole_panels(indices_of(weight_.row_order));
  if (!in_panels) take_stored_order();
  const bool is_scattered = weight_.planes || (weight_.row_order && !in_panels);
  // A rank's columns can be read in place, but prefetching would bring in the other ranks' too.
  kept_ = packing == Packing::at_load && (is_scattered || !weight_.codes.is_dense());
  if (kept_) done_with_ = source.done_with;
  if (is_scattered || kept_) return;
  awaits_nodes_ = context.nodes.count() > 1;
  has_scattered_panels_ = static_cast<bool>(weight_.row_order);
  stored_.first = weight_.row_at(0);
  stored_.stride = weight_.codes.strides[0];
  // The kernels read whole strips of rows, and whole chunks of each, and a tensor may end where its file
  // does.
  const bool ends_evenly = outputs % kStripColumns == 0 && columns_ % kSliceColumns == 0;
  readable_panels_ = panels() - (ends_evenly ? 0 : 1);
}

// Rows that are stored together, in whatever order, are read in that order.
void BlockMatrix::take_stored_order() {
  const std::span order = indices_of(weight_.row_order);
  const auto [first, last] = std::ranges::minmax(order);
  if (last - first + 1 != outputs) return;
  places_.resize(outputs);
  for (int32_t output = 0; output < outputs; ++output) places_[order[output] - first] = output;
  weight_.codes = weight_.codes.slice(0, first, last + 1);
  weight_.row_order = {};
}

void BlockMatrix::settle(Context& context) const {
  if (kept_ && stored_.first == nullptr) keep_rows(context);
  if (std::exchange(awaits_nodes_, false)) move_to_nodes(context);
}

void BlockMatrix::move_to_nodes(Context& context) const {
  context.place_in_file(outputs, [&](Interval rows, const auto& add) {
    const int64_t together = has_scattered_panels_ ? kPanelColumns : rows.size();
    for (int64_t row = rows.begin; row < rows.end; row += together)
      add(start_of(row), (std::min(together, rows.end - row) - 1) * stored_.stride + row_bytes_);
  });
}

void BlockMatrix::keep_rows(Context& context) const {
  std::byte* rows = context.weight_memory(round_up(outputs, kStripColumns) * row_bytes_ + kMaxOverreadBytes);
  context.pool.run(panels(), Schedule::in_ranges, [&](int64_t panel, int) {
    const auto placed = context.place(panel, panels());
    gather(rows_of(panel), rows + panel * kPanelColumns * row_bytes_);
  });
  if (done_with_) std::ranges::for_each(weight_.stored(), done_with_);
  stored_.first = rows;
  stored_.stride = row_bytes_;
  readable_panels_ = panels();
}

Submatrix::Rounder BlockMatrix::rounder() const {
  return arranges_inputs_ ? nullptr : reinterpret_cast<Rounder>(codec_.round_row);
}

LeftRows BlockMatrix::make_left(Arena& scratch, int64_t rows) const {
  const int64_t slots = ceil_div(columns_, kSliceColumns) * rows;
  const int64_t refined = codec_.refines ? slots : 0;
  return {.words = scratch.array<Word>(slots * codec_.left_stride),
          .rows = rows,
          .residuals = scratch.array<Word>(refined * codec_.left_stride),
          .refined = scratch.array<uint16_t>(refined),
          .arranged = scratch.array<float>(arranges_inputs_ ? rows * columns_ : 0)};
}

// The columns that another rank has, in a block that it shares with this one, meet zeros.
void BlockMatrix::round_row(const float* x, Interval /*channels*/, const LeftRows& left, int64_t row) const {
  if (!arranges_inputs_) return codec_.round_row(x, columns_, left, row);
  float* arranged = left.arranged + row * columns_;
  if (inputs < columns_) std::fill_n(arranged, columns_, 0.0F);
  if (column_run_ > 1) {
    for (int64_t first = 0; first < inputs; first += column_run_)
      std::copy_n(x + first, column_run_, arranged + weight_.column_order.at<int32_t>()[first]);
  } else if (weight_.column_order) {
    for (const int32_t column : indices_of(weight_.column_order)) arranged[column] = *x++;
  } else {
    std::copy_n(x, inputs, arranged + weight_.first_column);
  }
  codec_.round_row(arranged, columns_, left, row);
}

int64_t BlockMatrix::scratch_words(int64_t /*rows*/) const {
  if (readable_panels_ == panels()) return 0;
  return round_up(kPanelColumns * row_bytes_ + kMaxOverreadBytes, kLineBytes) / int64_t{sizeof(Word)};
}

const std::byte* BlockMatrix::start_of(int64_t column) const {
  if (stored_.first == nullptr) return nullptr;
  return has_scattered_panels_ ? weight_.row_at(column) : stored_.first + column * stored_.stride;
}

Interval BlockMatrix::rows_of(int64_t panel) const {
  return {panel * kPanelColumns, std::min((panel + 1) * kPanelColumns, outputs)};
}

// Zeros fill the last strip.
void BlockMatrix::gather(Interval rows, std::byte* out) const {
  weight_.gather(rows, out);
  std::fill(out + rows.size() * row_bytes_, out + round_up(rows.size(), kStripColumns) * row_bytes_,
            std::byte{});
}

void BlockMatrix::multiply(Interval columns, PanelProduct product, Word* scratch) const {
  BlockRows weights = stored_;
  weights.first = start_of(columns.begin);
  if (columns.begin / kPanelColumns >= readable_panels_) {
    gather(columns, reinterpret_cast<std::byte*>(scratch));
    weights.first = reinterpret_cast<std::byte*>(scratch);
    weights.stride = row_bytes_;
  }
  const int64_t column = places_.empty() ? columns.begin : 0;
  if (!places_.empty()) weights.places = &places_[columns.begin];
  product.inputs = columns_;
  product.columns = columns.size();
  product.bias = bias_.empty() ? nullptr : &bias_[column];
  product.out += column;
  if (product.next == nullptr) product.next = weights.first;
  codec_.multiply_panel(weights, product);
}

}  // namespace farspan::cpu
