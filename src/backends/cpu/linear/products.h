#pragma once

// Several matrix products in two jobs: one rounds all their inputs, and one multiplies.

#include <optional>
#include <span>

#include "backends/cpu/linear/matrix.h"
#include "ops/fused_ops.h"

namespace farspan::cpu {

// The rows that a product reads.
struct InputRows {
  float* first = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  const int32_t* order = nullptr;  // if set, row i is row order[i] from `first`
  // If this is set, a row is the [gate | up] of a GatedMlp with this limit, and the gate is overwritten.
  std::optional<float> gate_limit{};

  static InputRows of(const Tensor& x) { return {x.at<float>(), x.strides[0], x.shape[0]}; }
  float* row(int64_t index) const { return first + (order != nullptr ? order[index] : index) * stride; }
  bool is_same_as(const InputRows& other) const;
};

struct Product {
  const Matrix* matrix = nullptr;  // a StackedMatrix
  InputRows x;
  float* out = nullptr;  // its first row
  int64_t out_stride = 0;
};

struct ProductOptions {
  Write write = Write::replace;
  Norm norm{};  // Rows go through this before they are rounded.
  // The panels to compute of a single product, whose matrix has one part. Empty means all.
  std::span<const Interval> panels{};
};

void multiply(Context& context, std::span<const Product> products, const ProductOptions& options = {});

}  // namespace farspan::cpu
