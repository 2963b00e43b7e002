// T tokens of width D.

#include "models/qwen3.h"

#include <utility>

#include "core/error.h"
#include "models/grouped_attention.h"

namespace farspan {
namespace {

class Qwen3 final : public Model {
 public:
  Qwen3(Qwen3Config config, Weights& weights) : c_(std::move(config)) {
    std::vector<TrackSpec> tracks;
    for (int64_t index = 0; index < c_.layers; ++index) {
      const std::string name = text("model.layers.{}", index);
      layers_.push_back({GroupedAttention(c_, c_.attention, weights, name, tracks),
                         FeedForward(c_, weights.of_feed_forward(index), name, c_.scored_mlp_kind(index))});
    }
    vocabulary_ = Vocabulary::load(c_, weights);
    rope_ = {c_.rope.frequencies(c_.attention.head_width), c_.rope.scale};
    spec_ = c_.spec();
    spec_.tracks = std::move(tracks);
    spec_.weights = weights.sizes();
  }

  const ModelSpec& spec() const override { return spec_; }

  Tensor forward(Pass& pass) const override {
    const Tensor x = vocabulary_.embed(pass.ops, pass.tokens);  // [T, D]
    const Tensor angles = rope_.angles(pass);
    for (int64_t index = 0; index < c_.layers; ++index) {
      pass.enter(index);
      pass.tap({"x_input"}, x);
      layers_[index].attention.add_to(x, pass, angles);
      pass.tap({"final_out"}, x);
      layers_[index].feed_forward.end_layer(x, pass);
    }
    return x;
  }

  Tensor logits(Ops& ops, const Tensor& state) const override { return vocabulary_.logits(ops, state); }

 private:
  struct Layer {
    GroupedAttention attention;
    FeedForward feed_forward;
  };

  Qwen3Config c_;
  std::vector<Layer> layers_;
  Vocabulary vocabulary_;
  RopeTable rope_;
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
  if (config.attention.head_width == 0)
    config.attention.head_width =
        weights.is_config_only() ? config.width / config.heads : stored_head_width(weights, config.heads);
  return std::make_unique<Qwen3>(std::move(config), weights);
}

}  // namespace farspan
