#pragma once

// Helpers for kernels that must leave the very bytes that the host does.

#include "backends/harness.h"

namespace farspan::test {

// Full of a byte that shows a stray or a missing store.
inline Tensor marked(Workbench& bench, const Shape& shape, DType dtype) {
  const Tensor made = bench.arena().tensor(shape, dtype);
  std::memset(made.data, 0x5A, made.bytes());
  return made;
}

// [T, H, D]. Few bits make ties and small values subnormal codes. Tokens differ vastly in size; one is zeros.
inline Tensor hard_to_round(Workbench& bench, const Shape& shape) {
  constexpr std::array kSizes{1.0F, 1e-6F, 0.0F, 1e20F, 1e-39F, 0.37F};
  const Tensor x = bench.normal(shape);
  for (int i = 0; i < shape.elements(); ++i) {
    float& value = x.at<float>()[i];
    value = std::ldexp(std::round(value * 16), -(i % 3) * (i % 8)) * kSizes[i / x.strides[0] % kSizes.size()];
  }
  return x;
}

// Both are dense.
inline testing::AssertionResult same_bytes(const Tensor& actual, const Tensor& expected) {
  const std::span ours(actual.at<uint8_t>(), actual.bytes());
  const std::span theirs(expected.at<uint8_t>(), expected.bytes());
  if (ours.size() != theirs.size()) return testing::AssertionFailure() << "the sizes differ";
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  if (our == ours.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "byte " << our - ours.begin() << " is " << int{*our} << ", not "
                                     << int{*their};
}

}  // namespace farspan::test
