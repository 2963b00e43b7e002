#pragma once

#include <memory>
#include <span>

#include "backends/cuda/queue.h"
#include "ops/backend.h"

namespace farspan::cuda {

// Backend's ops on matrices, with its contracts. It owns the memory of the matrices that it makes, and must
// outlive them. The first call of an op on some matrices and shapes may allocate and upload, so a graph can
// hold only a later one. `queue` is the device's own.
class Linear {
 public:
  // If `exact`, no operand is rounded.
  Linear(Device& device, bool exact);
  ~Linear();

  std::unique_ptr<Matrix> prepare(const MatrixSource& source, const Queue& queue);
  void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out, Write write,
              const Queue& queue);
  void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out, const Queue& queue);
  void experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing, const Tensor& out,
               const Queue& queue);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace farspan::cuda
