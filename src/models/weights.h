#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "ops/backend.h"

namespace farspan {

// A few f32 values that a model keeps for itself. Empty stands for "absent".
using Vector = std::vector<float>;

inline Tensor view(const Vector& values) {
  return values.empty() ? Tensor{} : Tensor::dense(values.data(), DType::f32, {std::ssize(values)});
}

// A linear layer in the checkpoint.
struct Linear {
  Tensor weight;  // [out, in]
  Vector bias{};
};

struct MatrixOptions {
  std::span<const float> input_balance{};
  bool exact = false;  // see MatrixSource
};

// Takes tensors from a checkpoint, checked against the shapes that the config implies, to a back end.
class Weights {
 public:
  Weights(const Checkpoint& checkpoint, Backend& backend) : checkpoint_(checkpoint), backend_(&backend) {}
  // Checks all the same but reads no matrix, and makes matrices that cannot be run.
  static Weights dry_run(const Checkpoint& checkpoint) { return Weights(checkpoint); }

  bool contains(const std::string& name) const { return checkpoint_.contains(name); }
  Shape shape(const std::string& name) const { return checkpoint_.tensor(name).shape; }
  // In its own float format, and still in the file.
  Tensor mapped(const std::string& name, const Shape& shape) const;
  Vector vector(const std::string& name, int64_t size) const;
  // NAME.weight [out, in], and NAME.bias if `biased`.
  Linear linear(const std::string& name, const Shape& shape, bool biased = false) const;

  // One matrix of layers that read the same input, stacked along the output.
  std::unique_ptr<Matrix> matrix(const std::vector<Linear>& layers, const MatrixOptions& options = {});
  // The typical size of each output of a layer whose inputs are independent and of the given sizes.
  Vector output_sizes(const Linear& layer, std::span<const float> input_sizes) const;

  // Of the matrices made so far.
  int64_t bytes() const { return bytes_; }

 private:
  explicit Weights(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  const Checkpoint& checkpoint_;
  Backend* backend_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace farspan
