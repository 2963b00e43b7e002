#pragma once

#include <cstdint>
#include <string_view>

#include "farspan/tensor.h"

namespace farspan {

constexpr int64_t values_per_element(DType dtype) { return dtype == DType::e2m1x2 ? 2 : 1; }
// Returns whether activations may have this type.
constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}
// Returns the name that NumPy and PyTorch give the type.
std::string_view name_of(DType dtype);

}  // namespace farspan
