#pragma once

#include <memory>
#include <span>

#include "backends/cuda/linear/products.h"
#include "ops/fused_ops.h"

namespace farspan::cuda {

// The ops on matrices of Backend and FusedOps, with their contracts. It must outlive the matrices that it
// makes. The first call of an op on some matrices and shapes may allocate, upload and wait, so a graph can
// hold only a later one. `queue` is the device's own.
class Linear {
 public:
  struct Options {
    bool exact = false;                          // no operand is rounded
    int64_t scratch_bytes = int64_t{512} << 20;  // about; a larger batch is cut
    ProductOptions products{};
  };

  Linear(Device& device, const Options& options)
      : options_(options), matrices_(device), products_(device, options.products) {}

  std::unique_ptr<Matrix> prepare(MatrixSource source, const Queue& queue);
  // The table is the host's, in blocks. It is uploaded when it is first seen, and must stay as it is.
  void take_rows(const Weight& table, const Tensor& ids, const Tensor& out, const Queue& queue);
  // With a norm there is one matrix.
  void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out, Write write,
              const Queue& queue, const Norm& norm = {});
  // `out` may be `x`.
  void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out, const Queue& queue,
                 const Norm& norm = {}, const Marks& marks = {});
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
                 FunctionRef<void(int64_t, int64_t)> body) const;
  void apply(const Mlps& mlps, const RowOrder& order, const Inputs& inputs, const Results& results,
             const Queue& queue);

  Options options_;
  Matrices matrices_;
  Products products_;
  std::map<const void*, std::unique_ptr<Matrix>> embeddings_;  // keyed by the table's address on the host
};

}  // namespace farspan::cuda
