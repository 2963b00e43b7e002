#pragma once

#include <cstdint>
#include <memory>

#include "core/function_ref.h"
#include "ops/ops.h"

namespace farspan {

// The ops of a GQA layer and of its usual faults, in float32, on whole tensors [T, heads, width]. Results
// come from the arena of `ops`.
class LayerMaths {
 public:
  // Query t sees the keys from 0 to first + t + ahead.
  struct CausalMask {
    int64_t first = 0;
    int64_t ahead = 0;
    double scale = 1;
  };

  LayerMaths();

  Tensor make(const Shape& shape, FunctionRef<double(int64_t row, int64_t head, int64_t channel)> value);
  // Converts any float format to float32. An absent tensor stays so.
  Tensor widened(const Tensor& x, const Shape& shape);
  // x [T, ...] times a dense weight [out, in], or the same memory as [in, out], plus an optional f32 bias.
  Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t head_width,
                 bool transposed = false);
  // table [T, 2, width / 2]
  Tensor rotate(const Tensor& x, const Tensor& table, Rotation rotation = Rotation::half_split);
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const CausalMask& mask);

  Ops& ops() { return ops_; }

 private:
  std::unique_ptr<Backend> backend_;
  Ops ops_;
};

// Views the same dense values in another shape.
inline Tensor reshaped(const Tensor& x, const Shape& shape) { return Tensor::dense(x.data, x.dtype, shape); }

}  // namespace farspan
