#include "models/model.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/folder.h"
#include "core/error.h"
#include "models/deepseek_v3.h"
#include "models/deepseek_v4.h"
#include "models/mtp_head.h"
#include "models/quantization.h"
#include "models/qwen3.h"
#include "models/qwen3_5.h"
#include "models/weights.h"
#include "ops/host_copy.h"

namespace farspan {
namespace {

using Loader = std::function<std::unique_ptr<Model>(Weights&)>;

// Reads the config now and the weights later.
template <auto kRead, auto kLoad>
Loader loader(const Config& config) {
  return [whole = kRead(config)](Weights& weights) {
    auto settings = whole;
    settings.layers = std::min(settings.layers, weights.layer_range().layers);
    std::unique_ptr<Model> model = kLoad(settings, weights);
    require(!weights.layer_range().draft_head || model->draft_head() != nullptr,
            "speculative 'mtp' needs a head for multi-token prediction, which {} has not; use 'ngram'",
            settings.model_type);
    return model;
  };
}

struct Architecture {
  std::string_view model_type;
  std::string_view class_name;  // the model's class in transformers
  Loader (*read)(const Config&);
  // If this is set, the model may be the text_config of that class, whose vision tower is never read.
  std::string_view multimodal_class{};
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"llama", "LlamaForCausalLM", loader<Qwen3Config::llama, load_qwen3>},
    {"qwen2", "Qwen2ForCausalLM", loader<Qwen3Config::qwen2, load_qwen3>},
    {"qwen3", "Qwen3ForCausalLM", loader<Qwen3Config::qwen3, load_qwen3>},
    {"qwen3_moe", "Qwen3MoeForCausalLM", loader<Qwen3Config::qwen3_moe, load_qwen3>},
    {"qwen3_5", "Qwen3_5ForCausalLM", loader<Qwen35Config::dense, load_qwen3_5>,
     "Qwen3_5ForConditionalGeneration"},
    {"qwen3_5_moe", "Qwen3_5MoeForCausalLM", loader<Qwen35Config::moe, load_qwen3_5>,
     "Qwen3_5MoeForConditionalGeneration"},
    {"qwen3_next", "Qwen3NextForCausalLM", loader<Qwen35Config::next, load_qwen3_5>},
    {"deepseek_v3", "DeepseekV3ForCausalLM", loader<DeepSeekV3Config::v3, load_deepseek_v3>},
    {"deepseek_v32", "DeepseekV32ForCausalLM", loader<DeepSeekV3Config::v32, load_deepseek_v3>},
    {"deepseek_v4", "DeepseekV4ForCausalLM", loader<DeepSeekV4Config::read, load_deepseek_v4>},
});

const Architecture& architecture_of(const Config& config) {
  const Json type = config["model_type"];
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.model_type == type.string()) return architecture;
    if (!architecture.multimodal_class.empty() && text("{}_text", architecture.model_type) == type.string())
      return architecture;
    known += text("{}{}", known.empty() ? "" : ", ", architecture.model_type);
  }
  const std::vector<Json> classes = config["architectures"].items();
  type.refuse_because(text("that architecture{} is not supported; these are: {}",
                           classes.empty() ? "" : text(" ({})", classes[0].string()), known));
}

// Refuses the features that no architecture implements.
void refuse_unsupported(const Config& config, const Architecture& architecture) {
  for (const char* key : {"vision_config", "audio_config", "text_config"}) {
    if (config[key] && architecture.multimodal_class.empty())
      config[key].refuse_because("multimodal models are not supported");
  }
  check_quantization(config);
  if (!config["per_layer_config"].keys().empty()) {
    config["per_layer_config"].refuse_because("settings by layer are not supported");
  }
  if (const Json file = config["transformers_weights"])
    choice_of(file, {"model.safetensors", "model.safetensors.index.json"});
  expect_setting(config["logit_scale"], 1);
  if (!config["llama_4_scaling"].is_off())
    config["llama_4_scaling"].refuse_because("scaling the queries by their position is not supported");
  if (!config["is_causal"].boolean_or(true)) {
    config["is_causal"].refuse_because("only causal attention is supported");
  }
}

// Early Llamas say LLaMA, and PyTorch's FSDP puts its name before that of a class that it trains.
bool names_class(std::string_view name, std::string_view class_name) {
  if (name.starts_with("FSDP")) name.remove_prefix(4);
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(name, class_name, {}, lower, lower);
}

// Another class under the same model_type, a classifier or a publisher's own, computes something else.
void check_class(const Config& config, const Architecture& architecture) {
  const std::vector<Json> classes = config["architectures"].items();
  const auto is_ours = [&](const Json& name) {
    return names_class(name.string(), architecture.class_name) ||
           (!architecture.multimodal_class.empty() &&
            names_class(name.string(), architecture.multimodal_class));
  };
  if (!classes.empty() && std::ranges::none_of(classes, is_ours)) {
    config["architectures"].refuse_because(
        text("of model_type {} only {} is supported; to run it as that, set it with hf_overrides",
             architecture.model_type, architecture.class_name));
  }
}

Loader loader_for(const Config& config) {
  const Architecture& architecture = architecture_of(config);
  refuse_unsupported(config, architecture);
  check_class(config, architecture);
  return architecture.read(config);
}

}  // namespace

Tensor Pass::rope_angles(const Tensor& at, const Vector& frequencies, float scale) const {
  Tensor shifted = at;
  if (start_position != 0) {
    const HostCopy unshifted(ops.device(), at);
    std::vector<int32_t> moved(unshifted->at<int32_t>(), unshifted->at<int32_t>(at.shape[0]));
    for (int32_t& position : moved) position += static_cast<int32_t>(start_position);
    shifted = ops.integers(moved);
  }
  const Tensor angles = ops.rope_angles(shifted, view(frequencies), scale);
  tap({kAnglesTap}, angles);
  return angles;
}

void check_supported(const Config& config) {
  loader_for(config);
  config.refuse_stray_overrides();
  if (!config.folder().empty()) refuse_adapter_tensors(config.folder());
}

ModelSpec describe_model(const Config& config, const Checkpoint* checkpoint, const LayerRange& layer_range) {
  const Loader load = loader_for(config);
  if (layer_range.draft_head) require_draft_head(config);
  Weights weights = checkpoint != nullptr
                        ? Weights(*checkpoint, nullptr, layer_range, {}, check_quantization(config))
                        : Weights(read_stored_dtypes(config), layer_range);
  ModelSpec spec = load(weights)->spec();
  for (TrackSpec& track : spec.tracks) track.key_balance = track.value_balance = {};
  return spec;
}

std::unique_ptr<Model> load_model(const Config& config, const Checkpoint& checkpoint, Backend& backend,
                                  const LayerRange& layer_range, const MatrixFormats& formats,
                                  const ExpertsInRam& in_ram) {
  const Loader load = loader_for(config);
  Weights weights(checkpoint, &backend, layer_range, formats, check_quantization(config));
  weights.keep_in_ram(in_ram);
  return load(weights);
}

}  // namespace farspan
