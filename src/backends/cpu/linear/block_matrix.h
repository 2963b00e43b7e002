#pragma once

#include <vector>

#include "backends/cpu/linear/matrix.h"

namespace farspan::cpu {

// One weight of blocks. Whole rows are read where the checkpoint has them. Planes and parts of rows are
// gathered once if matrices are packed at load, and otherwise planes are gathered at each use.
class BlockMatrix final : public Submatrix {
 public:
  BlockMatrix(const MatrixSource& source, Context& context, Packing packing);

  void settle(Context& context) const override;
  int64_t product_bytes() const override { return weight_.bytes(); }

  Rounder rounder() const override;
  LeftRows make_left(Arena& scratch, int64_t rows) const override;
  // Which groups are refined depends on the whole row.
  bool rounds_by_groups() const override { return false; }
  void round_row(const float* x, Interval channels, const LeftRows& left, int64_t row) const override;

  bool is_in_order() const override { return places_.empty(); }
  int64_t scratch_words(int64_t rows) const override;
  const std::byte* start_of(int64_t column) const override;
  void multiply(Interval columns, PanelProduct product, Word* scratch) const override;

 private:
  void take_stored_order();
  Interval rows_of(int64_t panel) const;
  void gather(Interval rows, std::byte* out) const;
  void keep_rows(Context& context) const;
  void move_to_nodes(Context& context) const;

  // What each product reads comes first, since a routed expert is seldom in the processor's caches.
  const BlockCodec& codec_;
  int64_t columns_;  // the columns that a row's whole blocks cover, which may exceed `inputs`
  // The kernels read the first panels where they lie. The others are copied to scratch at each use.
  mutable BlockRows stored_;
  mutable int64_t readable_panels_ = 0;
  bool arranges_inputs_;
  bool kept_ = false;
  bool has_scattered_panels_ = false;
  mutable bool awaits_nodes_ = false;  // Its rows stay in the file, and may lie on the wrong NUMA nodes.
  std::vector<float> bias_;
  std::vector<int32_t> places_;  // if the rows are stored in another order, the output that each gives

  Weight weight_;
  int64_t row_bytes_;
  int64_t column_run_ = 1;  // so many inputs at a time are neighbours in a column_order
  std::function<void(const Tensor&)> done_with_;
};

}  // namespace farspan::cpu
