#pragma once

#include <array>
#include <vector>

#include "backends/cpu/linear/matrix.h"

namespace farspan::cpu {

// A matrix as panels, either kept or made from the checkpoint each time that one is asked for.
class PanelMatrix final : public Submatrix {
 public:
  PanelMatrix(const MatrixSource& source, Context& context, Packing packing);

  // It balances the inputs, and packs every panel if that is wanted.
  void settle(Context& context) const override;
  int64_t product_bytes() const override;

  Rounder rounder() const override;
  LeftRows make_left(Arena& scratch, int64_t rows) const override;
  bool rounds_by_groups() const override { return true; }
  void round_row(const float* x, Interval channels, const LeftRows& left, int64_t row) const override;

  int64_t scratch_words(int64_t rows) const override { return needs_scratch(rows) ? panel_words() : 0; }
  void multiply(Interval columns, PanelProduct product, Word* scratch) const override;

 private:
  struct Row {
    const Weight* part;
    int64_t index;
  };
  using WideStrip = std::array<std::array<float, kGroupChannels>, kStripColumns>;

  // Whether products of `rows` rows read the checkpoint's codes, or else make the panel that they read.
  bool reads_codes(int64_t rows) const { return codec_->multiply_codes != nullptr && rows <= kMaxCodedRows; }
  bool needs_scratch(int64_t rows) const { return packed_ == nullptr && !reads_codes(rows); }
  int64_t left_stride(int64_t rows) const {
    return reads_codes(rows) ? codec_->coded_left_stride : codec_->geometry.left_stride();
  }
  int64_t panel_words() const { return kPanelStrips * strip_words(); }
  int64_t strip_words() const { return codec_->geometry.strips_size(inputs, codec_->group_channels); }
  // A plane has an odd number of lines, to spread the planes over the cache's sets.
  int64_t plane_words() const { return panels() * strip_words() | kStripColumns; }
  Row row_of(int64_t column) const;
  CodedRows coded_rows(int64_t first_column) const;
  void mark_nan_codes(Context& context) const;
  WeightSpread pack_all(Context& context) const;
  void place_in_file(Context& context) const;
  void for_each_part(int64_t begin, int64_t end, FunctionRef<void(const Tensor&)> visit) const;
  void pack_strips(Interval columns, Word* out, int64_t plane_stride, WeightSpread* spread = nullptr) const;
  void read_strip(int64_t column, int64_t channel, int64_t width, WideStrip& out) const;
  void pack_floats(int64_t first, Word* out, WeightSpread* spread) const;

  mutable const MatrixCodec* codec_;  // `settle` may take 16 bits for 12
  std::vector<Weight> parts_;
  bool kept_;
  bool transposed_;
  Tensor input_sizes_;
  std::function<void(const Tensor&)> done_with_;
  // `settle` fills these, since an expert that is never chosen is never read.
  mutable bool settled_ = false;
  mutable std::vector<float> bias_;  // padded to whole panels
  mutable std::vector<float> column_factors_;
  mutable std::vector<float> input_factors_;  // their inverses
  mutable Word* packed_ = nullptr;
};

}  // namespace farspan::cpu
