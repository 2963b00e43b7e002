// T tokens of width D; H query heads and Hkv key and value heads of width Dh.

#include "models/qwen3.h"

#include <cmath>
#include <optional>
#include <utility>

#include "core/error.h"
#include "models/balance.h"

namespace farspan {
namespace {

Vector for_each_head(const Vector& values, int64_t heads) {
  Vector repeated;
  for (int64_t head = 0; head < heads; ++head) repeated.insert(repeated.end(), values.begin(), values.end());
  return repeated;
}

class Attention {
 public:
  Attention(const Qwen3Config& c, Weights& weights, const std::string& layer)
      : c_(c), norm_(RmsNorm::load(weights, layer + ".input_layernorm", c.width, c.eps)) {
    const std::string name = layer + ".self_attn";
    const Linear q = weights.linear(name + ".q_proj", {c.heads * c.head_width, c.width}, c.qkv_biased);
    const Linear k = weights.linear(name + ".k_proj", {c.kv_heads * c.head_width, c.width}, c.qkv_biased);
    const Linear v = weights.linear(name + ".v_proj", k.weight.shape, c.qkv_biased);
    const Linear o = weights.linear(name + ".o_proj", {c.width, c.heads * c.head_width}, c.output_biased);
    if (c.qk_norms) {
      q_norm_ = RmsNorm::load(weights, name + ".q_norm", c.head_width, c.eps);
      k_norm_ = RmsNorm::load(weights, name + ".k_norm", c.head_width, c.eps);
    }
    key_balance_ = key_balance(
        q_norm_ ? for_each_head(q_norm_->weight, c.heads) : weights.output_sizes(q, norm_.weight),
        k_norm_ ? for_each_head(k_norm_->weight, c.kv_heads) : weights.output_sizes(k, norm_.weight),
        c.head_width);
    qkv_ = weights.matrix({q, k, v}, {.input_balance = norm_.balance});
    output_ = weights.matrix({o});
  }

  TrackSpec track() const {
    return {.heads = c_.kv_heads,
            .key_width = c_.head_width,
            .value_width = c_.head_width,
            .key_balance = view(key_balance_).split_last(c_.head_width)};
  }

  // x [T, D] += W_o softmax(q k / sqrt(Dh)) v
  void add_to(const Tensor& x, Ops& ops, const Tensor& angles, const TrackHandle& cache) const {
    const auto scope = ops.scope();
    const Tensor qkv = ops.linear(norm_(ops, x), *qkv_).split_last(c_.head_width);
    Tensor q = qkv.slice(1, 0, c_.heads);                                 // [T, H, Dh]
    Tensor k = qkv.slice(1, c_.heads, c_.heads + c_.kv_heads);            // [T, Hkv, Dh]
    const Tensor v = qkv.slice(1, c_.heads + c_.kv_heads, qkv.shape[1]);  // [T, Hkv, Dh]
    if (q_norm_) q = (*q_norm_)(ops, q);
    if (k_norm_) k = (*k_norm_)(ops, k);
    ops.rope(q, angles);
    ops.rope(k, angles);

    cache.append(k, v);
    const Partial attended = ops.empty_partial(q.shape);
    cache.attend(q, static_cast<float>(1 / std::sqrt(c_.head_width)), attended);
    ops.add_linear(x, ops.finish(attended).join_last(), *output_);
  }

 private:
  const Qwen3Config& c_;
  RmsNorm norm_;
  std::optional<RmsNorm> q_norm_;
  std::optional<RmsNorm> k_norm_;
  Vector key_balance_;
  std::unique_ptr<Matrix> qkv_;
  std::unique_ptr<Matrix> output_;
};

class FeedForward {
 public:
  FeedForward(const Qwen3Config& c, Weights& weights, const std::string& layer, bool has_experts)
      : c_(c), norm_(RmsNorm::load(weights, layer + ".post_attention_layernorm", c.width, c.eps)) {
    if (has_experts) {
      router_ = weights.matrix({weights.linear(layer + ".mlp.gate", {c.experts, c.width})}, {.exact = true});
      experts_ = load_experts(weights, layer + ".mlp.experts", c.experts, c.expert, norm_);
    } else {
      mlp_ = load_mlp(weights, layer + ".mlp", c.mlp, norm_);
    }
  }

  // x [T, D] += mlp(x), or the weighted sum of each token's best experts
  void add_to(const Tensor& x, Ops& ops) const {
    const auto scope = ops.scope();
    const Tensor normed = norm_(ops, x);
    if (router_) {
      ops.add_experts(x, normed, experts_, ops.route(ops.linear(normed, *router_), c_.router));
    } else {
      ops.add_gated_mlp(x, normed, mlp_);
    }
  }

 private:
  const Qwen3Config& c_;
  RmsNorm norm_;
  GatedMlp mlp_;
  std::unique_ptr<Matrix> router_;
  std::vector<GatedMlp> experts_;
};

class Qwen3 final : public Model {
 public:
  Qwen3(Qwen3Config config, Weights& weights) : c_(std::move(config)) {
    for (int64_t index = 0; index < c_.layers; ++index) {
      const std::string name = text("model.layers.{}", index);
      layers_.push_back(
          {Attention(c_, weights, name), FeedForward(c_, weights, name, c_.has_experts(index))});
    }
    vocabulary_ = Vocabulary::load(weights, {}, c_.vocabulary);
    frequencies_ = c_.rope.frequencies(c_.head_width);

    spec_ = c_.spec();
    spec_.weight_bytes = weights.bytes();
    for (const Layer& layer : layers_) spec_.tracks.push_back(layer.attention.track());
  }

  const ModelSpec& spec() const override { return spec_; }

  Tensor forward(const Pass& pass) const override {
    Ops& ops = pass.ops;
    const Tensor x = vocabulary_.embed(ops, pass.tokens);  // [T, D]
    const Tensor angles =
        ops.rope_angles(pass.positions, view(frequencies_), c_.rope.scale);  // [T, 2, Dh / 2]
    for (size_t index = 0; index < layers_.size(); ++index) {
      if (pass.before_layer) pass.before_layer();
      layers_[index].attention.add_to(x, ops, angles, pass.tracks[index]);
      layers_[index].feed_forward.add_to(x, ops);
    }
    return x;
  }

  Tensor logits(Ops& ops, const Tensor& state) const override { return vocabulary_.logits(ops, state); }

 private:
  struct Layer {
    Attention attention;
    FeedForward feed_forward;
  };

  Qwen3Config c_;
  std::vector<Layer> layers_;
  Vocabulary vocabulary_;
  Vector frequencies_;
  ModelSpec spec_;
};

int64_t stored_head_width(const Weights& weights, int64_t heads) {
  const std::string name = "model.layers.0.self_attn.q_proj.weight";
  const Shape shape = weights.shape(name);
  require(shape.rank() == 2 && shape.elements() > 0 && shape[0] % (2 * heads) == 0,
          "the config has no head_dim, and tensor {} of shape {} does not hold {} heads of an even width",
          name, shape.str(), heads);
  return shape[0] / heads;
}

}  // namespace

std::unique_ptr<Model> load_qwen3(Qwen3Config config, Weights& weights) {
  if (config.head_width == 0) config.head_width = stored_head_width(weights, config.heads);
  return std::make_unique<Qwen3>(std::move(config), weights);
}

}  // namespace farspan
