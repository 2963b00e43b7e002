#pragma once

// Random weights for the tests of products.

#include <limits>

#include "backends/harness.h"
#include "core/dtype.h"

namespace farspan::test {

// Returns a matrix of random codes, at an odd address. FP8 scales of a float format are no powers of two.
inline Weight quantised(Workbench& bench, const Shape& shape, DType format,
                        DType scale_format = DType::e8m0) {
  const Shape of_codes{shape[0], shape[1] / values_per_element(format)};
  const Tensor codes = Tensor::dense(bench.arena().bytes(of_codes.elements() + 1) + 1, format, of_codes);
  narrow(bench.normal(shape, format == DType::e4m3 ? 140 : 3).at<float>(), shape.elements(), format,
         codes.data);
  const Tensor scales = bench.filled(Weight::scales_shape(format, shape[0], shape[1]), 0);
  std::generate_n(scales.at<float>(), scales.shape.elements(),
                  [&] { return std::exp2(std::uniform_real_distribution<float>(-11, -6)(bench.random())); });
  return {codes, bench.copy(scales, scale_format)};
}

// Prepares the matrix as a model would whose floats are held in `of_floats`.
inline std::unique_ptr<Matrix> prepare(Backend& backend, MatrixSource source, WeightFormat of_floats) {
  source.format = of_floats;
  return backend.prepare(source);
}

// Experts of each format in turn.
struct Mixture {
  static constexpr int64_t kWidth = 48;
  static constexpr int64_t kHidden = 70;

  Mixture(Workbench& bench, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      if (i % 3 == 0) {
        weights.emplace_back(bench.normal({2 * kHidden, kWidth}, 0.2F), bench.normal({kWidth, kHidden}));
      } else {
        const DType format = i % 3 == 1 ? DType::e4m3 : DType::e2m1x2;
        weights.emplace_back(quantised(bench, {2 * kHidden, kWidth}, format),
                             quantised(bench, {kWidth, kHidden}, format));
      }
    }
  }
  std::vector<GatedMlp> on(Backend& backend, WeightFormat of_floats = WeightFormat::bits16) const {
    std::vector<GatedMlp> experts;
    for (const auto& [gate_up, down] : weights) {
      experts.push_back(
          {prepare(backend, {{gate_up}}, of_floats), prepare(backend, {{down}}, of_floats), limit});
    }
    return experts;
  }

  std::vector<std::pair<Weight, Weight>> weights;
  float limit = std::numeric_limits<float>::infinity();
};

}  // namespace farspan::test
