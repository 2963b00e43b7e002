#include "ops/row_maths.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ops/pages.h"

namespace farspan {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each of the n lines of a square by its sum plus eps.
void normalise_lines(float* square, int64_t n, int64_t line_stride, int64_t stride, float eps) {
  for (int64_t line = 0; line < n; ++line, square += line_stride) {
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += square[i * stride];
    for (int64_t i = 0; i < n; ++i) square[i * stride] /= sum + eps;
  }
}

}  // namespace

void layer_norm(std::span<const float> x, const float* weight, const float* bias, float eps, float* out) {
  const auto count = static_cast<double>(x.size());
  double mean = 0;
  for (const float value : x) mean += value / count;
  double variance = 0;
  for (const float value : x) variance += (value - mean) * (value - mean) / count;
  const double factor = 1 / std::sqrt(variance + eps);
  for (size_t i = 0; i < x.size(); ++i)
    out[i] = static_cast<float>((x[i] - mean) * factor * weight[i] + bias[i]);
}

void hadamard(std::span<float> x) {
  const size_t size = size_t{1} << std::countr_zero(x.size());
  size_t half = 1;
  if (size >= 4) {  // two rounds at once, which are too narrow for vectors
    for (size_t i = 0; i < x.size(); i += 4) {
      const float a = x[i] + x[i + 1];
      const float b = x[i] - x[i + 1];
      const float c = x[i + 2] + x[i + 3];
      const float d = x[i + 2] - x[i + 3];
      x[i] = a + c;
      x[i + 1] = b + d;
      x[i + 2] = a - c;
      x[i + 3] = b - d;
    }
    half = 4;
  }
  for (; half < size; half *= 2) {
    for (size_t first = 0; first < x.size(); first += 2 * half) {
      float* __restrict low = &x[first];
      float* __restrict high = &x[first + half];
      for (size_t i = 0; i < half; ++i) {
        const float sum = low[i] + high[i];
        high[i] = low[i] - high[i];
        low[i] = sum;
      }
    }
  }
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for (float& value : x) value *= factor;
}

void round_as(const Coding& coding, std::span<float> x) {
  const bool e4m3 = coding.codes == DType::e4m3;
  const float min_normal = e4m3 ? 0x1p-6F : 1;
  const float dropped_bits = e4m3 ? 0x1.8p20F : 0x1.8p22F;
  const size_t group = coding.group_in(std::ssize(x));
  for (size_t first = 0; first < x.size(); first += group) {
    const std::span<float> members = x.subspan(first, group);
    const float scale = scale_for(coding.codes, Scaling::power_of_two, members);
    const auto floor = std::bit_cast<int32_t>(min_normal * scale);
    for (float& value : members) {
      // The last bit of the sum is worth the code's last bit.
      const int32_t exponent = std::max(std::bit_cast<int32_t>(value) & 0x7F800000, floor);
      const float rounder = std::bit_cast<float>(exponent) * dropped_bits;
      value = (value + rounder) - rounder;
    }
  }
}

void pool(std::span<const PooledRow> rows, std::span<float> out) {
  constexpr size_t kChunk = 64;
  for (size_t first = 0; first < out.size(); first += kChunk) {
    const size_t count = std::min(kChunk, out.size() - first);
    float peaks[kChunk];
    float masses[kChunk] = {};
    float sums[kChunk] = {};
    std::fill_n(peaks, kChunk, -std::numeric_limits<float>::infinity());
    for (const PooledRow& row : rows) {
      for (size_t i = 0; i < count; ++i)
        peaks[i] = std::max(peaks[i], row.gates[first + i] + row.biases[first + i]);
    }
    for (const PooledRow& row : rows) {
      for (size_t i = 0; i < count; ++i) {
        const float mass = std::exp(row.gates[first + i] + row.biases[first + i] - peaks[i]);
        masses[i] += mass;
        sums[i] += mass * row.values[first + i];
      }
    }
    for (size_t i = 0; i < count; ++i) out[first + i] = sums[i] / masses[i];
  }
}

void stream_weights(std::span<const float> y, const float* base, const float* scales,
                    const StreamOptions& options, float* out) {
  const int64_t n = options.streams;
  for (int64_t j = 0; j < n; ++j) out[j] = sigmoid(scales[0] * y[j] + base[j]) + options.eps;
  if (std::ssize(y) == n) return;
  for (int64_t j = n; j < 2 * n; ++j) out[j] = 2 * sigmoid(scales[1] * y[j] + base[j]);

  float* square = out + 2 * n;  // [to, from]
  for (int64_t from = 0; from < n; ++from) {
    const auto logit = [&](int64_t to) {
      return scales[2] * y[(2 + from) * n + to] + base[(2 + from) * n + to];
    };
    float peak = logit(0);
    for (int64_t to = 1; to < n; ++to) peak = std::max(peak, logit(to));
    for (int64_t to = 0; to < n; ++to) square[to * n + from] = std::exp(logit(to) - peak);
  }
  normalise_lines(square, n, 1, n, 0);
  for (int64_t i = 0; i < n * n; ++i) square[i] += options.eps;
  for (int64_t round = 0; round < options.rounds; ++round) {
    if (round > 0) normalise_lines(square, n, 1, n, options.eps);
    normalise_lines(square, n, n, 1, options.eps);
  }
}

}  // namespace farspan
