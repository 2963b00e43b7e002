#pragma once

#include <vector>

#include "backends/cpu/machine.h"
#include "ops/backend.h"

namespace farspan::cpu {

// A matrix as panels, either kept or made from the checkpoint each time that one is asked for.
class PanelMatrix final : public Matrix {
 public:
  PanelMatrix(const MatrixSource& source, const ProductKernels& kernels);

  // Packs every panel once, into `memory`, which outlives the matrix.
  void pack(ThreadPool& pool, Arena& memory, const std::function<void(const Tensor&)>& done_with);

  const ProductKernels& kernels() const { return kernels_; }
  int64_t panels() const { return ceil_div(outputs, kPanelColumns); }
  int64_t panel_words() const { return panel_size(inputs, kernels_.depth); }
  bool is_packed() const { return packed_ != nullptr; }
  // `scratch` holds panel_words(), and is needed only if the matrix is not packed.
  const Word* panel(int64_t index, Word* scratch) const;

  // Each is null if there is none.
  const float* bias(int64_t column) const { return bias_.empty() ? nullptr : &bias_[column]; }
  const float* input_factors(int64_t channel) const {
    return input_factors_.empty() ? nullptr : &input_factors_[channel];
  }

 private:
  void pack_panel(int64_t index, Word* out) const;

  const ProductKernels& kernels_;
  std::vector<Tensor> parts_;
  std::vector<float> bias_;  // padded to whole panels
  std::vector<float> column_factors_;
  std::vector<float> input_factors_;  // their inverses
  Word* packed_ = nullptr;
};

}  // namespace farspan::cpu
