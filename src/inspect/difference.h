#pragma once

// How far two values of one stage lie apart.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/function_ref.h"
#include "farspan/tensor.h"

namespace farspan {

struct Coord {
  int64_t row = 0;
  int64_t head = 0;
  int64_t channel = 0;
};

// The relative errors of a Difference that rounding explains.
struct Allowance {
  double typical = 0;
  double worst = 0;
};

struct Difference {
  // Returns the first head beyond the worst allowed error. If there is none but the typical error is too
  // large, it returns the first head beyond that allowance.
  std::optional<Coord> first_beyond(const Allowance& allowance) const;
  // One figure for how far apart they are: the fraction of choices that differ, or a relative error.
  double overall() const;
  // Returns only the relative errors, over the rows that `counts` accepts.
  Difference of_rows(FunctionRef<bool(int64_t row)> counts) const;

  int64_t heads = 1;
  // [rows, heads]: the L2 norm of the error over that of the head, or of its row's average head if that is
  // larger. Infinite where only one side is finite. For choices, it is the fraction that differ.
  std::vector<float> errors;
  double typical = 0;  // their root mean square
  double worst = 0;

  // These take the first value as the reference, and pass over all that is not finite.
  double relative_l2 = 0;
  double max_error = 0;
  Coord max_error_at{};
  // The largest magnitude of the reference.
  double peak = 0;
  double mean_error = 0;
  int64_t nans_a = 0;
  int64_t nans_b = 0;
  bool any_finite = false;  // whether some element is finite on both sides
  // The first places where both sides have NaN, and the same infinity.
  std::optional<Coord> shared_nan{};
  std::optional<Coord> shared_infinity{};

  int64_t choices = 0;  // 0 unless the values are choices of keys or experts
  int64_t changed_choices = 0;
};

// A stage [N, heads, width] with a dense last axis, at any alignment, and the rows to take of it: all if
// empty.
struct Operand {
  Tensor value;
  std::span<const int64_t> rows{};

  int64_t count() const { return rows.empty() ? value.shape[0] : std::ssize(rows); }
  const std::byte* head(int64_t row, int64_t index) const {
    return value.address(rows.empty() ? row : rows[row], index);
  }
};

bool holds_choices(DType dtype);
// Reads a value of a dtype that holds choices, at any alignment.
int64_t integer_at(const std::byte* values, DType dtype, int64_t index);
// How integers are compared. In a set a negative entry is unused, and the two may differ in width.
enum class Integers : uint8_t { as_sets, in_order };
// Both operands have the same shape.
Difference measure(const Operand& a, const Operand& b, Integers integers = Integers::as_sets);

}  // namespace farspan
