#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "inspect/layer_maths.h"
#include "inspect/report.h"

namespace farspan {

struct Rows {
  int64_t begin = 0;
  int64_t end = 0;

  Tensor of(const Tensor& x) const { return x.slice(0, begin, end); }
};

// Some rows of a stage, f32 [rows, heads, width].
using Compute = std::function<Tensor(Rows)>;

// A way to get a stage wrong.
struct Cause {
  std::string text;
  Compute compute;
  bool only_in_dump = false;  // only the dump is wrong, and the port went on with the right values
};

// How a stage follows from the stages before it.
struct StageRule {
  Compute compute;
  Allowance allowance;
  std::function<std::vector<Cause>(Rows)> causes;  // that are worth trying on these rows
};

// Compares a dumped stage with its rule. If they part, it names the cause that explains the rows there. If
// only the dump is wrong, `dumped` is overwritten with the right values, so that the next stage is not blamed
// too.
Finding judge(LayerMaths& maths, const std::string& tap, const Tensor& dumped, const StageRule& rule);

}  // namespace farspan
