#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/runtime/context.h"
#include "ops/backend.h"

namespace farspan::cpu {

// Some neighbouring outputs of a matrix, all in one format. They are multiplied panel by panel.
class Submatrix {
 public:
  virtual ~Submatrix() = default;

  // This must precede any product. The first call does what loading has left to do.
  virtual void settle(Context& context) const = 0;
  // Returns the bytes that a product reads, which may grow when the matrix settles.
  virtual int64_t product_bytes() const = 0;

  // Submatrices with the same rounder can read each other's rounded inputs. Null means that no other can.
  using Rounder = void (*)();
  virtual Rounder rounder() const = 0;
  virtual LeftRows make_left(Arena& scratch, int64_t rows) const = 0;
  // Whether each kGroupChannels of a row are rounded without the others.
  virtual bool rounds_by_groups() const = 0;
  // Rounds some channels of the row `x`: all, or else whole groups where that is allowed.
  virtual void round_row(const float* x, Interval channels, const LeftRows& left, int64_t row) const = 0;

  int64_t panels() const { return ceil_div(outputs, kPanelColumns); }
  // Whether each panel gives neighbouring outputs, in order.
  virtual bool is_in_order() const { return true; }
  // What each thread needs for a product of so many rows.
  virtual int64_t scratch_words(int64_t rows) const = 0;
  // Returns where an output's weights begin, if the product before it should prefetch them.
  virtual const std::byte* start_of(int64_t /*column*/) const { return nullptr; }
  // The columns are whole strips of one panel. `product` has its rows, its output and what comes next.
  virtual void multiply(Interval columns, PanelProduct product, Word* scratch) const = 0;

  int64_t outputs = 0;
  int64_t inputs = 0;
};

bool stays_in_blocks(const Weight& part, const MatrixSource& source, const Context& context);

// One file may give each of a fused layer's parts a format of its own.
struct StackedMatrix final : Matrix {
  StackedMatrix(const MatrixSource& source, Context& context, Packing packing);

  std::vector<std::unique_ptr<Submatrix>> parts;
};

inline const StackedMatrix& stacked(const Matrix& matrix) {
  return static_cast<const StackedMatrix&>(matrix);
}

}  // namespace farspan::cpu
