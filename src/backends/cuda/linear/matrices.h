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
  int inputs = 0;
  int outputs = 0;
  ProductShape shape;
  // Whether any is held in float32, any is not, and any has sources.
  bool has_exact = false;
  bool has_rounded = false;
  bool gathers = false;
};

// Brings weights into a GPU's memory, and keeps them for as long as it lives. Quantised weights keep their
// size. Floats become float16 with a power of two for each row, which holds bfloat16 exactly over 30 binades.
class Matrices {
 public:
  explicit Matrices(Device& device) : device_(device) {}

  // The source's format is heeded only if it is float32.
  std::unique_ptr<Matrix> prepare(const MatrixSource& source, const Queue& queue);
  // The table is uploaded when it is first asked for. No kernel overlaps a copy, so one that starts early
  // finds the matrices of its table complete.
  const MatrixTable& table_of(std::span<const Matrix* const> matrices);

 private:
  std::byte* take(int64_t bytes);
  template <class T>
  T* keep(std::span<const T> values);

  Device& device_;
  std::vector<Reservation> blocks_;
  std::span<std::byte> rest_;  // the unused end of the last of `blocks_`
  int64_t taken_ = 0;
  std::map<std::vector<const float*>, MatrixTable> tables_;  // key: `factors` addresses, which never recur
};

}  // namespace farspan::cuda
