#include "inspect/difference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <utility>

#include "formats/numbers.h"

namespace farspan {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

std::vector<int64_t> sorted_choices(const Operand& operand, int64_t row, int64_t head) {
  std::vector<int64_t> choices;
  for (int64_t i = 0; i < operand.value.shape[2]; ++i) {
    const int64_t choice = integer_at(operand.head(row, head), operand.value.dtype, i);
    if (choice >= 0) choices.push_back(choice);
  }
  std::ranges::sort(choices);
  return choices;
}

// Returns how many choices one head has, and how many of them differ.
std::pair<int64_t, int64_t> count_choices(const Operand& a, const Operand& b, int64_t row, int64_t head,
                                          Integers integers) {
  if (integers == Integers::in_order) {
    int64_t changed = 0;
    for (int64_t i = 0; i < a.value.shape[2]; ++i) {
      if (integer_at(a.head(row, head), a.value.dtype, i) != integer_at(b.head(row, head), b.value.dtype, i))
        ++changed;
    }
    return {a.value.shape[2], changed};
  }
  const std::vector<int64_t> first = sorted_choices(a, row, head);
  const std::vector<int64_t> second = sorted_choices(b, row, head);
  std::vector<int64_t> both;
  std::ranges::set_intersection(first, second, std::back_inserter(both));
  const int64_t choices = std::max(std::ssize(first), std::ssize(second));
  return {choices, choices - std::ssize(both)};
}

void measure_choices(const Operand& a, const Operand& b, Integers integers, Difference& difference) {
  for (int64_t row = 0; row < a.count(); ++row) {
    for (int64_t head = 0; head < difference.heads; ++head) {
      const auto [choices, changed] = count_choices(a, b, row, head, integers);
      difference.choices += choices;
      difference.changed_choices += changed;
      difference.errors.push_back(changed > 0 ? static_cast<float>(changed) / static_cast<float>(choices)
                                              : 0);
    }
  }
}

// Sums of squares over one head.
struct Squares {
  double error = 0;
  double a = 0;
  double b = 0;
  bool mismatched = false;  // the two sides differ in a value that is not finite
};

Squares measure_head(std::span<const float> a, std::span<const float> b, Coord place,
                     Difference& difference) {
  Squares squares;
  for (size_t i = 0; i < a.size(); ++i) {
    const double x = a[i];
    const double y = b[i];
    const double error = std::abs(x - y);
    if (!std::isfinite(error)) {
      difference.nans_a += std::isnan(x) ? 1 : 0;
      difference.nans_b += std::isnan(y) ? 1 : 0;
      const bool both_nan = std::isnan(x) && std::isnan(y);
      squares.mismatched |= x != y && !both_nan;
      if (both_nan && !difference.shared_nan) difference.shared_nan = place;
      if (x == y && !difference.shared_infinity) difference.shared_infinity = place;
      continue;
    }
    difference.any_finite = true;
    squares.error += error * error;
    squares.a += x * x;
    squares.b += y * y;
    difference.mean_error += error;
    difference.peak = std::max(difference.peak, std::abs(x));
    if (error > difference.max_error) {
      difference.max_error = error;
      difference.max_error_at = {place.row, place.head, static_cast<int64_t>(i)};
    }
  }
  return squares;
}

void measure_floats(const Operand& a, const Operand& b, Difference& difference) {
  const int64_t width = a.value.shape[2];
  std::vector<float> first(width);
  std::vector<float> second(width);
  std::vector<Squares> heads(difference.heads);
  Squares all;
  for (int64_t row = 0; row < a.count(); ++row) {
    double average = 0;
    for (int64_t head = 0; head < difference.heads; ++head) {
      widen(a.head(row, head), a.value.dtype, width, first.data());
      widen(b.head(row, head), b.value.dtype, width, second.data());
      const Squares& own = heads[head] = measure_head(first, second, {row, head}, difference);
      average += std::min(own.a, own.b) / static_cast<double>(difference.heads);
      all.error += own.error;
      all.a += own.a;
    }
    for (const Squares& own : heads) {
      const double error = own.error > 0 ? std::sqrt(own.error / std::max({own.a, own.b, average})) : 0;
      difference.errors.push_back(static_cast<float>(own.mismatched ? kInfinite : error));
    }
  }
  difference.relative_l2 = all.error > 0 ? std::sqrt(all.error / all.a) : 0;
  difference.mean_error /= static_cast<double>(std::max<int64_t>(a.count() * difference.heads * width, 1));
}

void summarise(Difference& difference, int64_t count) {
  double squares = 0;
  for (const double error : difference.errors) {
    squares += error * error;
    difference.worst = std::max(difference.worst, error);
  }
  difference.typical =
      std::min(difference.worst, std::sqrt(squares / static_cast<double>(std::max<int64_t>(count, 1))));
}

}  // namespace

Difference Difference::of_rows(FunctionRef<bool(int64_t)> counts) const {
  Difference part{.heads = heads, .errors = errors};
  int64_t count = 0;
  for (int64_t first = 0; first < std::ssize(errors); first += heads)
    counts(first / heads) ? void(count += heads)
                          : void(std::fill_n(part.errors.begin() + first, heads, 0.0F));
  summarise(part, count);
  return part;
}

std::optional<Coord> Difference::first_beyond(const Allowance& allowance) const {
  if (typical <= allowance.typical && worst <= allowance.worst) return std::nullopt;
  const double limit = worst > allowance.worst ? allowance.worst : allowance.typical;
  const int64_t index =
      std::ranges::find_if(errors, [&](float error) { return error > limit; }) - errors.begin();
  return Coord{index / heads, index % heads};
}

double Difference::overall() const {
  return choices > 0 ? static_cast<double>(changed_choices) / static_cast<double>(choices)
                     : std::max(typical, relative_l2);
}

bool holds_choices(DType dtype) { return dtype == DType::i32 || dtype == DType::i64 || dtype == DType::u8; }

int64_t integer_at(const std::byte* values, DType dtype, int64_t index) {
  int64_t value = 0;
  std::memcpy(&value, values + index * size_of(dtype), size_of(dtype));
  return dtype == DType::i32 ? static_cast<int32_t>(value) : value;
}

Difference measure(const Operand& a, const Operand& b, Integers integers) {
  Difference difference;
  difference.heads = a.value.shape[1];
  holds_choices(a.value.dtype) ? measure_choices(a, b, integers, difference)
                               : measure_floats(a, b, difference);
  summarise(difference, std::ssize(difference.errors));
  return difference;
}

}  // namespace farspan
