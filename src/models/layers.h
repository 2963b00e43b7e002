#pragma once

// What models have in common. `name` is a module's path in the checkpoint.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "models/weights.h"
#include "ops/ops.h"

namespace farspan {

struct RmsNorm {
  static RmsNorm load(const Weights& weights, const std::string& name, int64_t width, float eps);

  Tensor operator()(Ops& ops, const Tensor& x) const { return ops.rms_norm(x, view(weight), eps); }

  Vector weight;
  float eps = 0;
  Vector balance;  // for the matrices that read the result
};

struct MlpShape {
  int64_t width = 0;
  int64_t inner = 0;
  bool biased = false;

  double flops() const { return 6 * static_cast<double>(width * inner); }
};

// `norm` makes the input of each.
GatedMlp load_mlp(Weights& weights, const std::string& name, const MlpShape& shape, const RmsNorm& norm);
// Stored one by one as NAME.0 and so on, or stacked as NAME.gate_up_proj and NAME.down_proj.
std::vector<GatedMlp> load_experts(Weights& weights, const std::string& name, int64_t count,
                                   const MlpShape& shape, const RmsNorm& norm);

// The two ends of a model.
struct Vocabulary {
  struct Names {
    std::string embedding = "model.embed_tokens.weight";
    std::string norm = "model.norm";
    std::string head = "lm_head.weight";
  };
  struct Options {
    int64_t size = 0;
    int64_t width = 0;
    float eps = 0;
    bool tied = false;  // either table may stand for the other, if that is not stored
  };
  static Vocabulary load(Weights& weights, const Names& names, const Options& options);

  Tensor embed(Ops& ops, const Tensor& tokens) const { return ops.take_rows(embedding, tokens); }
  Tensor logits(Ops& ops, const Tensor& state) const { return ops.linear(norm(ops, state), *head); }

  Tensor embedding;  // stays in the file: only the rows in use are read
  RmsNorm norm;
  std::unique_ptr<Matrix> head;
};

}  // namespace farspan
