#pragma once

// What models have in common. `name` is a module's path in the checkpoint.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/decoder_config.h"
#include "models/model.h"
#include "models/weights.h"
#include "ops/ops.h"

namespace farspan {

// Returns `values`, once for each head.
Vector for_each_head(const Vector& values, int64_t heads);

struct RmsNorm {
  static RmsNorm load(Weights& weights, const std::string& name, int64_t width, float eps);
  // Takes the config's eps and offset.
  static RmsNorm load(const DecoderConfig& config, Weights& weights, const std::string& name, int64_t width);

  Tensor operator()(Ops& ops, const Tensor& x) const { return ops.rms_norm(x, view(weight), eps); }
  Norm fused() const { return {view(weight), eps}; }
  // The options for a matrix that reads this norm's output. They must not outlive the norm.
  MatrixOptions reader(Use use = Use::always) const { return {.input_sizes = view(weight), .use = use}; }

  Vector weight;
  float eps = 0;
};

struct RopeTable {
  // [T, 2, pairs]
  Tensor angles(const Pass& pass) const { return pass.rope_angles(pass.positions, frequencies, scale); }

  Vector frequencies;
  float scale = 1;
};

// The second half of a layer: a norm, then an MLP or a mixture of experts.
class FeedForward {
 public:
  FeedForward(const DecoderConfig& config, Weights& weights, const std::string& layer, MlpKind kind);

  // sum [T, D] += mlp(norm(x)), or the weighted sum of each token's experts
  void add_to(const Tensor& sum, const Tensor& x, const Pass& pass) const;
  // Adds to x itself, which is then the layer's output.
  void end_layer(const Tensor& x, const Pass& pass) const;

 private:
  RouterOptions routing_;
  RmsNorm norm_;
  std::optional<GatedMlp> mlp_;     // the MLP that every token takes: this rank's columns, if it has any
  std::unique_ptr<Matrix> router_;  // The gate of a shared expert is its last output.
  int64_t routed_ = 0;              // the experts of all ranks
  Vector router_bias_;
  std::vector<int32_t> experts_of_token_;  // [vocabulary, top_k]
  std::vector<GatedMlp> experts_;          // this rank's
  int64_t first_expert_ = 0;
};

// The embedding table, the final norm and the LM head.
struct Vocabulary {
  static Vocabulary load(const DecoderConfig& config, Weights& weights);

  Tensor embed(Ops& ops, const Tensor& tokens) const { return ops.take_rows(embedding.readable, tokens); }
  Tensor logits(Ops& ops, const Tensor& state) const {
    return ops.fuses() ? ops.normed_linear(state, norm.fused(), *head) : ops.linear(norm(ops, state), *head);
  }

  Table embedding;  // stays in the file: only the rows in use are read
  RmsNorm norm;
  std::unique_ptr<Matrix> head;  // this rank's rows
};

// The rows of `all` fall into groups of `size`. Each gives a matrix of its rows [begin, end).
struct RowGroups {
  int64_t size = 0;
  int64_t begin = 0;
  int64_t end = size;
};
using Matrices = std::vector<std::unique_ptr<Matrix>>;
Matrices matrices_by_group(Weights& weights, const Weight& all, const RowGroups& groups,
                           const MatrixOptions& options = {});

}  // namespace farspan
