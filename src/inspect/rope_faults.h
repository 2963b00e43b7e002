#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "inspect/layer_maths.h"

namespace farspan {

// How the angles of plain RoPE come about.
struct RopeRule {
  enum class Rounding : uint8_t { none, frequencies, angles };  // what is rounded to bfloat16

  // [rows, 2, pairs]: cos, then sin.
  Tensor table(LayerMaths& maths, int64_t rows, int64_t pairs) const;

  double theta = 0;
  int64_t first_position = 0;
  Rounding rounding = Rounding::none;
};

struct RopeFault {
  std::string text;
  RopeRule rule;
};

// The rotations [T, 2, pairs] that take half-split `before` to `after`, each times the size of its pairs.
Tensor observed_rotations(LayerMaths& maths, const Tensor& before, const Tensor& after);
// The wrong rules that come closest to such rotations, or to a table.
std::vector<RopeFault> likely_faults(LayerMaths& maths, const RopeRule& right, const Tensor& observed);

}  // namespace farspan
