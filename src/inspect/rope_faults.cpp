#include "inspect/rope_faults.h"

#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "formats/numbers.h"
#include "models/rope.h"

namespace farspan {
namespace {

std::vector<float> frequencies_of(double theta, int64_t pairs) {
  return RopeConfig{.theta = theta}.frequencies(2 * pairs);
}

// Searches the numbers from 100 to a billion whose first two digits are a multiple of `stride`.
double closest_theta(LayerMaths& maths, RopeRule rule, const Tensor& observed, int stride) {
  double best = rule.theta;
  double best_fit = -std::numeric_limits<double>::infinity();
  for (int exponent = 1; exponent < 8; ++exponent) {
    for (int digits = 10; digits < 100; digits += stride) {
      const auto scope = maths.ops().scope();
      rule.theta = digits * std::pow(10.0, exponent);
      const float* table = rule.table(maths, observed.shape[0], observed.shape[2]).at<float>();
      const double fit =
          std::inner_product(table, table + observed.shape.elements(), observed.at<float>(), 0.0);
      if (fit <= best_fit) continue;
      best = rule.theta;
      best_fit = fit;
    }
  }
  return best;
}

// The slowest pair tells the position roughly, and each faster one more exactly.
int64_t position_of_first_row(const RopeRule& rule, const Tensor& observed) {
  const std::vector<float> frequencies = frequencies_of(rule.theta, observed.shape[2]);
  auto position = static_cast<double>(rule.first_position);
  for (int64_t pair = observed.shape[2] - 1; pair >= 0; --pair) {
    const double angle = std::atan2(*observed.at<float>(0, 1, pair), *observed.at<float>(0, 0, pair));
    position +=
        std::remainder(angle - position * frequencies[pair], 2 * std::numbers::pi) / frequencies[pair];
  }
  return std::isfinite(position) ? std::llround(position) : rule.first_position;
}

}  // namespace

Tensor RopeRule::table(LayerMaths& maths, int64_t rows, int64_t pairs) const {
  const std::vector<float> frequencies = frequencies_of(theta, pairs);
  const auto rounded = [&](float value, Rounding from) {
    return rounding >= from ? from_bf16(to_bf16(value)) : value;
  };
  return maths.make({rows, 2, pairs}, [&](int64_t row, int64_t side, int64_t pair) {
    const float position = rounded(static_cast<float>(first_position + row), Rounding::angles);
    const double angle =
        rounded(position * rounded(frequencies[pair], Rounding::frequencies), Rounding::angles);
    return side == 0 ? std::cos(angle) : std::sin(angle);
  });
}

Tensor observed_rotations(LayerMaths& maths, const Tensor& before, const Tensor& after) {
  const int64_t pairs = before.shape[2] / 2;
  return maths.make({before.shape[0], 2, pairs}, [&](int64_t row, int64_t side, int64_t pair) {
    double sum = 0;
    for (int64_t head = 0; head < before.shape[1]; ++head) {
      const float* x = before.at<float>(row, head, pair);
      const float* y = after.at<float>(row, head, pair);
      sum += side == 0 ? x[0] * y[0] + x[pairs] * y[pairs] : x[0] * y[pairs] - x[pairs] * y[0];
    }
    return sum;
  });
}

std::vector<RopeFault> likely_faults(LayerMaths& maths, const RopeRule& right, const Tensor& observed) {
  std::vector<RopeFault> faults;
  const int64_t position = position_of_first_row(right, observed);
  faults.push_back(
      {text("RoPE's position is off by {:+}", position - right.first_position), {right.theta, position}});
  for (const int stride : {10, 1}) {
    const double theta = closest_theta(maths, right, observed, stride);
    faults.push_back({text("RoPE's theta is about {}, where shape.txt has {}", theta, right.theta),
                      {theta, right.first_position}});
  }
  faults.push_back({"RoPE's frequencies were rounded to bfloat16",
                    {right.theta, right.first_position, RopeRule::Rounding::frequencies}});
  faults.push_back({"RoPE's angles were computed in bfloat16",
                    {right.theta, right.first_position, RopeRule::Rounding::angles}});
  return faults;
}

}  // namespace farspan
