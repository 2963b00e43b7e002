#include "inspect/report.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/numbers.h"

namespace farspan {

Finding::Finding(std::string name, Difference measured, const Allowance& allowed, std::optional<Place> first,
                 std::span<const int64_t> rows, int64_t tokens)
    : tap(std::move(name)), difference(std::move(measured)), allowance(allowed), parts_at(first) {
  const std::vector<float> errors = std::exchange(difference.errors, {});
  const auto token_of = [&](int64_t row) { return rows.empty() ? row : rows[row]; };
  if (rows.empty()) tokens = std::ssize(errors) / difference.heads;
  column_rows = std::max<int64_t>(ceil_div(tokens, kMostColumns), 1);
  profile.assign(ceil_div(tokens, column_rows), std::numeric_limits<float>::quiet_NaN());
  for (int64_t i = 0; i < std::ssize(errors); ++i) {
    float& worst = profile[token_of(i / difference.heads) / column_rows];
    worst = std::fmax(worst, errors[i]);
  }
  difference.max_error_at.row = token_of(difference.max_error_at.row);
  if (parts_at) parts_at->row = token_of(parts_at->row);
}

}  // namespace farspan
