#pragma once

#include <memory>
#include <span>

#include "backends/cuda/linear/gemm_plans.h"
#include "backends/cuda/linear/matrices.h"

namespace farspan::cuda {

// Backend's ops on matrices, with its contracts. A lone 16-bit matrix goes to cuBLASLt, and all else to our
// own kernels. It must outlive the matrices that it makes. The first call of an op on some matrices and
// shapes may allocate, upload and wait, so a graph can hold only a later one. `queue` is the device's own.
class Linear {
 public:
  struct Options {
    bool exact = false;                          // no operand is rounded
    int64_t scratch_bytes = int64_t{512} << 20;  // about; a larger batch is cut
  };

  Linear(Device& device, const Options& options)
      : matrices_(device, options.exact), plans_(device), scratch_bytes_(options.scratch_bytes) {}

  std::unique_ptr<Matrix> prepare(const MatrixSource& source, const Queue& queue) {
    return matrices_.prepare(source, queue);
  }
  void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out, Write write,
              const Queue& queue);
  void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out, const Queue& queue);
  void experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing, const Tensor& out,
               const Queue& queue);

 private:
  struct Mlps {
    const MatrixTable& gate_up;
    const MatrixTable& down;
    float limit;
  };

  Mlps tables_of(std::span<const GatedMlp> mlps);
  void in_chunks(int64_t tokens, int64_t bytes_each, const Queue& queue,
                 FunctionRef<void(int64_t, int64_t)> body);
  RawSums multiply(const MatrixTable& table, const RowOrder& order, const Queue& queue,
                   FunctionRef<void(const Operands&)> round);
  RawSums apply(const Mlps& mlps, const RowOrder& order, const Tensor& x, const Queue& queue);

  Matrices matrices_;
  GemmPlans plans_;
  int64_t scratch_bytes_;
};

}  // namespace farspan::cuda
