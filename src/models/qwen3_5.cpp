// T tokens of width D.

#include "models/qwen3_5.h"

#include <utility>
#include <variant>

#include "core/error.h"
#include "models/gated_delta_net.h"
#include "models/grouped_attention.h"
#include "models/mtp_head.h"

namespace farspan {
namespace {

class Qwen35 final : public Model {
 public:
  Qwen35(Qwen35Config config, Weights& weights) : c_(std::move(config)), spec_(c_.spec()) {
    for (int64_t index = 0; index < c_.layers; ++index) {
      const std::string name = text("model.layers.{}", index);
      Mixer mixer = c_.is_linear[index]
                        ? Mixer(GatedDeltaNet(c_, c_.delta_net, weights, name, spec_.states))
                        : Mixer(GroupedAttention(c_, c_.attention, weights, name, spec_.tracks));
      layers_.push_back({std::move(mixer),
                         FeedForward(c_, weights.of_feed_forward(index), name, c_.scored_mlp_kind(index))});
    }
    vocabulary_ = Vocabulary::load(c_, weights);
    rope_ = {c_.rope.frequencies(c_.attention.rope_width), c_.rope.scale};
    if (weights.layer_range().draft_head) load_draft_head(weights);
    spec_.weights = weights.sizes();
  }

  const ModelSpec& spec() const override { return spec_; }

  Tensor forward(Pass& pass) const override {
    const Tensor x = vocabulary_.embed(pass.ops, pass.tokens);  // [T, D]
    const Tensor angles = rope_.angles(pass);
    for (int64_t index = 0; index < c_.layers; ++index) {
      const Layer& layer = layers_[index];
      pass.enter(index);
      pass.tap({"x_input"}, x);
      const auto* linear = std::get_if<GatedDeltaNet>(&layer.mixer);
      linear != nullptr ? linear->add_to(x, pass)
                        : std::get<GroupedAttention>(layer.mixer).add_to(x, pass, angles);
      pass.tap({"final_out"}, x);
      layer.feed_forward.end_layer(x, pass);
    }
    return x;
  }

  Tensor logits(Ops& ops, const Tensor& state) const override { return vocabulary_.logits(ops, state); }
  const DraftHead* draft_head() const override { return draft_head_.get(); }

 private:
  using Mixer = std::variant<GatedDeltaNet, GroupedAttention>;
  struct Layer {
    Mixer mixer;
    FeedForward feed_forward;
  };

  void load_draft_head(Weights& weights) {
    const std::string layer = "mtp.layers.0";
    MtpInput input(c_, weights, {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"});
    const MlpKind kind = c_.experts > 0 ? MlpKind::by_score : MlpKind::dense;
    c_.add_draft_head(spec_, kind, c_.attention.cost(c_.width, c_.heads));
    GroupedAttention attention(c_, c_.attention, weights, layer, spec_.tracks);
    draft_head_ = std::make_unique<MtpHead<GroupedAttention>>(
        vocabulary_, rope_, std::move(input), std::move(attention),
        FeedForward(c_, weights.of_feed_forward(c_.layers), layer, kind),
        RmsNorm::load(c_, weights, "mtp.norm", c_.width));
  }

  Qwen35Config c_;
  ModelSpec spec_;
  std::vector<Layer> layers_;
  Vocabulary vocabulary_;
  RopeTable rope_;
  std::unique_ptr<DraftHead> draft_head_;
};

// Beside a vision tower, the text model has a name of its own.
std::vector<std::string> qwen3_5_spellings(const std::string& name) {
  constexpr std::string_view kAlone = "model.";
  if (!name.starts_with(kAlone)) return {name};
  return {name, "model.language_model." + name.substr(kAlone.size())};
}

}  // namespace

std::unique_ptr<Model> load_qwen3_5(Qwen35Config config, Weights& weights) {
  weights.respell(qwen3_5_spellings);
  return std::make_unique<Qwen35>(std::move(config), weights);
}

}  // namespace farspan
