#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/cuda/linear/product_args.h"
#include "backends/cuda/runtime/queue.h"
#include "ops/backend.h"

namespace farspan::cuda {

struct GpuMatrix final : Matrix {
  MatrixView view;
};

// Matrices of one shape, as kernels take them.
struct MatrixTable {
  const MatrixView* views = nullptr;  // in the GPU's memory
  int count = 0;
  MatrixView first;
  std::vector<Number> formats;  // each once
  int inputs = 0;
  int outputs = 0;
  int depth = 0;  // the largest
};

// Brings weights into a GPU's memory, and keeps them for as long as it lives. FP8 and FP4 codes stay as they
// are. Floats become float16 with a power of two for each row, which holds bfloat16 exactly over 30 binades.
class Matrices {
 public:
  // If `exact`, every matrix becomes float32.
  Matrices(Device& device, bool exact) : device_(device), exact_(exact) {}

  std::unique_ptr<Matrix> prepare(const MatrixSource& source, const Queue& queue);
  // The table is uploaded when it is first asked for.
  const MatrixTable& table_of(std::span<const Matrix* const> matrices);

 private:
  std::byte* take(int64_t bytes);

  Device& device_;
  bool exact_;
  std::vector<Reservation> blocks_;
  std::span<std::byte> rest_;  // of the last block
  int64_t taken_ = 0;
  std::map<std::vector<const char*>, MatrixTable> tables_;  // by their codes, whose addresses never recur
};

}  // namespace farspan::cuda
