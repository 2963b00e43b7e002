#include "models/layers.h"

#include <utility>

#include "core/error.h"
#include "models/balance.h"

namespace farspan {

RmsNorm RmsNorm::load(const Weights& weights, const std::string& name, int64_t width, float eps) {
  Vector weight = weights.vector(name + ".weight", width);
  Vector balance = input_balance(weight);
  return {std::move(weight), eps, std::move(balance)};
}

GatedMlp load_mlp(Weights& weights, const std::string& name, const MlpShape& shape, const RmsNorm& norm) {
  const Linear gate = weights.linear(name + ".gate_proj", {shape.inner, shape.width}, shape.biased);
  const Linear up = weights.linear(name + ".up_proj", {shape.inner, shape.width}, shape.biased);
  const Linear down = weights.linear(name + ".down_proj", {shape.width, shape.inner}, shape.biased);
  return {weights.matrix({gate, up}, {.input_balance = norm.balance}), weights.matrix({down})};
}

std::vector<GatedMlp> load_experts(Weights& weights, const std::string& name, int64_t count,
                                   const MlpShape& shape, const RmsNorm& norm) {
  std::vector<GatedMlp> experts;
  if (!weights.contains(name + ".gate_up_proj") && !weights.contains(name + ".down_proj")) {
    for (int64_t expert = 0; expert < count; ++expert) {
      // NOLINTNEXTLINE(performance-inefficient-vector-operation): the count is not checked yet
      experts.push_back(load_mlp(weights, text("{}.{}", name, expert), shape, norm));
    }
    return experts;
  }
  const Tensor gate_up = weights.mapped(name + ".gate_up_proj", {count, 2 * shape.inner, shape.width});
  const Tensor down = weights.mapped(name + ".down_proj", {count, shape.width, shape.inner});
  experts.reserve(count);
  for (int64_t expert = 0; expert < count; ++expert) {
    experts.push_back({weights.matrix({Linear{gate_up[expert]}}, {.input_balance = norm.balance}),
                       weights.matrix({Linear{down[expert]}})});
  }
  return experts;
}

Vocabulary Vocabulary::load(Weights& weights, const Names& names, const Options& options) {
  // As in transformers, a table that is stored counts even if the config calls it tied.
  const auto table = [&](const std::string& name, const std::string& twin) {
    const bool borrowed = options.tied && !weights.contains(name) && weights.contains(twin);
    return weights.mapped(borrowed ? twin : name, {options.size, options.width});
  };
  const Tensor embedding = table(names.embedding, names.head);
  RmsNorm norm = RmsNorm::load(weights, names.norm, options.width, options.eps);
  auto head = weights.matrix({Linear{table(names.head, names.embedding)}}, {.input_balance = norm.balance});
  return {embedding, std::move(norm), std::move(head)};
}

}  // namespace farspan
