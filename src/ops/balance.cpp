#include "ops/balance.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace farspan {
namespace {

// A sample of so many rows gives a column's magnitude to within about a seventh.
constexpr int64_t kSampledOutputs = 64;
// If an input seems smaller than this, the sample may have missed its few ordinary weights.
constexpr float kMinSampledSize = 1.0F / 16;
// Squares of balanced values must stay within float32.
constexpr double kMaxExponent = 24;

// Weights may be zero, or not even finite.
bool is_usable(double size) { return std::isfinite(size) && size > 0; }

float median_of_usable(std::vector<float> sizes) {
  std::erase_if(sizes, [](float size) { return !is_usable(size); });
  if (sizes.empty()) return 1;
  const auto middle = sizes.begin() + std::ssize(sizes) / 2;
  std::nth_element(sizes.begin(), middle, sizes.end());
  return *middle;
}

// The nearest power of two, or 1 for a ratio between 1 / `tolerated` and `tolerated`.
float nearest_power(double ratio, double tolerated) {
  if (!is_usable(ratio) || (1 / tolerated < ratio && ratio < tolerated)) return 1;
  const double exponent = std::clamp(std::round(std::log2(ratio)), -kMaxExponent, kMaxExponent);
  return std::ldexp(1.0F, static_cast<int>(exponent));
}

// Bytes hold no weight exactly, so their factor need not be a power of two. The weights take three quarters
// of the excess, which on SmolLM2 gives a tenth to a fifth less divergence than half does.
float factor_for_bytes(float excess, float column) {
  const double ratio = std::sqrt(excess * std::sqrt(double{excess})) / column;
  if (!is_usable(ratio)) return 1;
  return static_cast<float>(std::clamp(ratio, std::exp2(-kMaxExponent), std::exp2(kMaxExponent)));
}

// Even spacing alone would take the same channel of every head.
int64_t sampled_output(int64_t index, int64_t count, int64_t outputs) {
  return index * outputs / count + index * 37 % (outputs / count);
}

// Calls visit(weights [inputs]) for each of the sampled outputs.
template <class Visit>
void sample_outputs(std::span<const Weight> parts, bool transposed, int64_t max_outputs, const Visit& visit) {
  std::vector<float> weights(transposed ? parts[0].outputs() : parts[0].inputs());
  if (transposed) {
    const int64_t count = std::min(max_outputs, parts[0].inputs());
    std::vector<float> block(weights.size() * count);
    std::vector<float> row(parts[0].inputs());
    for (int64_t input = 0; input < std::ssize(weights); ++input) {
      parts[0].read(input, 0, std::ssize(row), row.data());
      for (int64_t i = 0; i < count; ++i)
        block[input * count + i] = row[sampled_output(i, count, std::ssize(row))];
    }
    for (int64_t output = 0; output < count; ++output) {
      for (int64_t input = 0; input < std::ssize(weights); ++input)
        weights[input] = block[input * count + output];
      visit(weights);
    }
    return;
  }
  int64_t outputs = 0;
  for (const Weight& part : parts) outputs += part.outputs();
  const int64_t count = std::min(max_outputs, outputs);
  for (int64_t i = 0; i < count; ++i) {
    int64_t output = sampled_output(i, count, outputs);
    const Weight* part = parts.data();
    for (; output >= part->outputs(); ++part) output -= part->outputs();
    part->read(output, 0, std::ssize(weights), weights.data());
    visit(weights);
  }
}

// The top bits of a float's magnitude are 128 * (127 + its logarithm), nearly, and are cheap to add up.
int32_t level_of(float value) { return std::bit_cast<int32_t>(value) >> 16 & 0x7FFF; }
float size_at(int32_t level) { return std::bit_cast<float>(level << 16); }

// The size is 0 for an input whose sampled weights are all zero, or are not finite.
std::vector<float> sampled_sizes(std::span<const Weight> parts, bool transposed, int64_t max_outputs) {
  const int64_t inputs = transposed ? parts[0].outputs() : parts[0].inputs();
  // Each sum is over an input's weights that are not zero, relative to the typical weight of their output.
  std::vector<int32_t> counts(inputs);
  std::vector<float> levels(inputs);
  std::vector<float> squares(inputs);
  sample_outputs(parts, transposed, max_outputs, [&](const std::vector<float>& weights) {
    int64_t sum = 0;
    int32_t count = 0;
    for (const float weight : weights) {
      sum += level_of(weight);
      count += level_of(weight) != 0 ? 1 : 0;
    }
    if (count == 0) return;
    const auto typical = static_cast<int32_t>(sum / count);
    const float inverse = 1 / size_at(typical);
    for (int64_t i = 0; i < inputs; ++i) {
      const int32_t level = level_of(weights[i]);
      counts[i] += level != 0 ? 1 : 0;
      levels[i] += static_cast<float>(level != 0 ? level - typical : 0);
      squares[i] += (weights[i] * inverse) * (weights[i] * inverse);
    }
  });

  // A geometric mean is large only if most weights are, and a root mean square small only if all are.
  std::vector<float> geometric(inputs);
  std::vector<float> quadratic(inputs);
  for (int64_t i = 0; i < inputs; ++i) {
    if (counts[i] == 0) continue;
    const auto mean_level = static_cast<int32_t>(levels[i] / static_cast<float>(counts[i]));
    geometric[i] = size_at(std::clamp(level_of(1) + mean_level, 0, level_of(INFINITY)));
    quadratic[i] = std::sqrt(squares[i] / static_cast<float>(counts[i]));
  }
  const float ordinary_geometric = median_of_usable(geometric);
  const float ordinary_quadratic = median_of_usable(quadratic);
  std::vector<float> sizes(inputs);
  for (int64_t i = 0; i < inputs; ++i) {
    if (!is_usable(quadratic[i])) continue;
    sizes[i] = std::min(std::max(1.0F, geometric[i] / ordinary_geometric), quadratic[i] / ordinary_quadratic);
  }
  return sizes;
}

}  // namespace

std::vector<float> input_weight_sizes(std::span<const Weight> parts, bool transposed) {
  std::vector<float> sizes = sampled_sizes(parts, transposed, kSampledOutputs);
  // Blocks round small weights to zero, so such an input is common, and its other weights are of ordinary
  // size.
  if (std::ranges::all_of(parts, [](const Weight& part) { return part.blocks.has_value(); }))
    std::ranges::replace(sizes, 0.0F, 1.0F);
  if (std::ranges::min(sizes) < kMinSampledSize)
    sizes = sampled_sizes(parts, transposed, std::numeric_limits<int64_t>::max());
  std::ranges::replace(sizes, 0.0F, 1.0F);
  return sizes;
}

std::vector<float> matrix_balance(std::span<const Weight> parts, bool transposed, const Tensor& input_sizes,
                                  WeightFormat format) {
  const std::vector<float> columns = input_weight_sizes(parts, transposed);
  std::vector<float> terms(columns.size(), 1);
  for (size_t i = 0; input_sizes && i < terms.size(); ++i)
    terms[i] = std::fabs(*input_sizes.at<float>(i)) * columns[i];
  const float ordinary = median_of_usable(terms);
  std::vector<float> factors(columns.size());
  // A small term proves nothing: models give a tiny norm weight to a channel whose values are huge.
  for (size_t i = 0; i < factors.size(); ++i) {
    const float excess = std::max(1.0F, terms[i] / ordinary);
    factors[i] = format == WeightFormat::int8 ? factor_for_bytes(excess, columns[i])
                                              : nearest_power(std::sqrt(excess) / columns[i], 2);
  }
  if (std::ranges::count(factors, 1.0F) == std::ssize(factors)) factors.clear();
  return factors;
}

std::vector<float> cache_balance(std::span<const float> cached, std::span<const float> readers,
                                 int64_t width) {
  const int64_t group = std::ssize(readers) / std::ssize(cached);
  std::vector<float> factors;
  for (int64_t head = 0; head < std::ssize(cached) / width; ++head) {
    const std::span<const float> own = cached.subspan(head * width, width);
    std::vector<float> ratios(width);
    for (int64_t i = 0; i < width; ++i) {
      double squares = 0;
      for (int64_t member = 0; member < group; ++member)
        squares += std::pow(readers[(head * group + member) * width + i], 2);
      ratios[i] = static_cast<float>(std::fabs(own[i]) / std::sqrt(squares));
    }
    const float ordinary = median_of_usable(ratios);
    std::vector<float> balanced(width);
    for (int64_t i = 0; i < width; ++i) {
      ratios[i] = nearest_power(std::sqrt(double{ratios[i]} / ordinary), 1);
      balanced[i] = std::fabs(own[i]) / ratios[i];
    }
    const float common = nearest_power(median_of_usable(balanced), 4);
    for (const float ratio : ratios) factors.push_back(ratio * common);
  }
  return factors;
}

std::vector<float> sizes_by_pair(std::vector<float> sizes, const RotatedChannels& channels) {
  const int64_t pairs = channels.count / 2;
  const bool halves = channels.rotation == Rotation::half_split;
  for (int64_t first = channels.first; first < std::ssize(sizes); first += channels.width) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      float& a = sizes[first + (halves ? pair : 2 * pair)];
      float& b = sizes[first + (halves ? pair + pairs : 2 * pair + 1)];
      a = b = static_cast<float>(std::sqrt((double{a} * a + double{b} * b) / 2));
    }
  }
  return sizes;
}

}  // namespace farspan
