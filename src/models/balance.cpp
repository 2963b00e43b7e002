#include "models/balance.h"

#include <algorithm>
#include <cmath>

namespace farspan {
namespace {

constexpr double kOutlier = 4;  // times the median
constexpr double kLargestExponent = 12;

// Weights may be zero, or not even finite.
bool is_usable(double size) { return std::isfinite(size) && size > 0; }

double median_of_usable(std::vector<double> sizes) {
  std::erase_if(sizes, [](double size) { return !is_usable(size); });
  if (sizes.empty()) return 1;
  const auto middle = sizes.begin() + std::ssize(sizes) / 2;
  std::nth_element(sizes.begin(), middle, sizes.end());
  return *middle;
}

// The power of two nearest to the square root: each operand takes half of the imbalance.
float half_of(double ratio) {
  if (!is_usable(ratio)) return 1;
  const double exponent = std::clamp(std::round(std::log2(ratio) / 2), -kLargestExponent, kLargestExponent);
  return std::ldexp(1.0F, static_cast<int>(exponent));
}

}  // namespace

std::vector<float> input_balance(std::span<const float> norm_weight) {
  std::vector<double> sizes;
  for (const float weight : norm_weight) sizes.push_back(std::fabs(weight));
  const double median = median_of_usable(sizes);
  std::vector<float> factors;
  for (const double size : sizes) factors.push_back(size >= kOutlier * median ? half_of(size / median) : 1);
  if (std::ranges::count(factors, 1.0F) == std::ssize(factors)) factors.clear();
  return factors;
}

std::vector<float> key_balance(std::span<const float> query_sizes, std::span<const float> key_sizes,
                               int64_t width) {
  const int64_t pairs = width / 2;
  const int64_t group = std::ssize(query_sizes) / std::ssize(key_sizes);
  const auto pair_squares = [&](std::span<const float> sizes, int64_t head, int64_t pair) {
    const double first = sizes[head * width + pair];
    const double second = sizes[head * width + pairs + pair];
    return first * first + second * second;
  };

  std::vector<float> factors(key_sizes.size());
  for (int64_t head = 0; head < std::ssize(key_sizes) / width; ++head) {
    std::vector<double> ratios(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      double queries = 0;
      for (int64_t member = 0; member < group; ++member) {
        queries += pair_squares(query_sizes, head * group + member, pair);
      }
      ratios[pair] = queries > 0 ? std::sqrt(pair_squares(key_sizes, head, pair) / queries) : 0;
    }
    // A factor that a whole head shares changes nothing, so an ordinary pair gets 1.
    const double median = median_of_usable(ratios);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      factors[head * width + pair] = factors[head * width + pairs + pair] = half_of(ratios[pair] / median);
    }
  }
  return factors;
}

}  // namespace farspan
