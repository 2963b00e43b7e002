#include "checkpoint/gguf/settings.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <type_traits>

#include "checkpoint/config.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/end_tokens.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/text.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

using Item = GgufValue::Item;
using Members = std::map<std::string, std::string, std::less<>>;  // a JSON object: name -> JSON text

constexpr size_t kMaxStringBytes = 200;  // no setting that is a string has a longer choice

std::string object_of(const Members& members) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : members) parts.push_back(text("\"{}\": {}", name, value));
  return text("{{{}}}", joined(parts));
}

template <class Items>
std::string list_of(const Items& items) {
  std::vector<std::string> parts;
  for (const auto& item : items) parts.push_back(text("{}", item));
  return text("[{}]", joined(parts));
}

// A float is written in its shortest form, which gives back the 1e-05 of the original config. JSON has no
// NaN, so that becomes a string, which whoever reads it refuses.
std::string json_of(const Item& item) {
  return std::visit(
      [](const auto& value) {
        using T = std::decay_t<decltype(value)>;
        if constexpr (std::is_same_v<T, std::string_view>) {
          return Json::quote(value.substr(0, kMaxStringBytes));
        } else if constexpr (std::is_floating_point_v<T>) {
          return std::isfinite(value) ? text("{}", value) : text("\"{}\"", value);
        } else {
          return text("{}", value);
        }
      },
      item);
}

// The keys under the architecture's name, without it. It notes which have been read.
class Keys {
 public:
  Keys(const GgufModel& model, std::string_view architecture)
      : model_(model), prefix_(text("{}.", architecture)), all_(as_json()) {}

  // Returns the value as it is stored.
  Json whole(std::string_view key) { return all_[*read_.insert(prefix_ + std::string(key)).first]; }

  // A list has an item for each layer, and they must be equal. A layer to which the key does not apply may
  // have 0.
  Json of_layers(std::string_view key, const std::vector<bool>& skipped) {
    Json value = whole(key);
    if (!value.is_list()) return value;
    std::vector<Json> items;
    size_t layer = 0;
    for (const Json& item : value.items()) {
      if (layer >= skipped.size() || !skipped[layer] || !item.is_off()) items.push_back(item);
      ++layer;
    }
    if (items.empty() || std::ranges::count(items, items[0].dump(), &Json::dump) != std::ssize(items))
      value.refuse_because("settings that differ by layer are not supported");
    return items[0];
  }
  Json operator[](std::string_view key) { return of_layers(key, {}); }

  int64_t size(std::string_view key) { return (*this)[key].integer(1, Config::kMaxSize); }
  int64_t size_or(std::string_view key, int64_t fallback) { return (*this)[key] ? size(key) : fallback; }

  // Refuses a key that is there with another value.
  void expect(std::string_view key, double supported, std::string_view reason) {
    if (const Json value = (*this)[key]; value && value.number() != supported) value.refuse_because(reason);
  }

  void refuse_unread(const GgufArchitecture& architecture) const {
    for (const std::string& key : all_.keys()) {
      if (!read_.contains(key) && !all_[key].is_off() &&
          !architecture.passes_over(key.substr(prefix_.size())))
        all_[key].refuse_because("that key is not supported for this architecture");
    }
  }

 private:
  Json as_json() const {
    std::vector<std::string> members;
    size_t items = 0;
    for (const auto& [key, value] : model_.first().keys()) {
      if (!key.starts_with(prefix_)) continue;
      items += value.count;
      require(items <= kMaxJsonItems,
              "{}: key {} takes the architecture's settings over the limit of {} items", model_.name(),
              printable(key), kMaxJsonItems);
      std::vector<std::string> parts;
      value.for_each([&](const Item& item) { parts.push_back(json_of(item)); });
      members.push_back(
          text("{}: {}", Json::quote(printable(key)), value.is_list ? list_of(parts) : parts[0]));
    }
    return Json::parse(text("{{{}}}", joined(members)), model_.name(), Json::Blame::argument);
  }

  const GgufModel& model_;
  std::string prefix_;
  Json all_;
  std::set<std::string> read_;
};

class Translation {
 public:
  explicit Translation(const GgufModel& model)
      : model_(model), architecture_(architecture_of(model)), keys_(model, architecture_.name) {}

  GgufSettings run() {
    config_["model_type"] = Json::quote(architecture_.model_type);
    read_vocabulary();
    read_layers();
    for (const std::span<const GgufKeyRule> table : architecture_.keys) {
      for (const GgufKeyRule& rule : table) apply(rule, config_);
    }
    read_rope_scaling();
    switch (architecture_.attention) {
      case GgufAttention::grouped:
        read_grouped();
        keys_.expect("rope.dimension_count", static_cast<double>(result_.head_width),
                     text("RoPE must take all {} channels of a head", result_.head_width));
        break;
      case GgufAttention::hybrid:
        read_layer_types();
        read_grouped();
        read_hybrid();
        break;
      case GgufAttention::latent:
        read_latent();
        break;
      case GgufAttention::compressed:
        read_compressed();
        break;
    }
    if (const Json pooling = keys_["pooling_type"]; !pooling.is_off())
      pooling.refuse_because("models for embeddings or ranking are not supported");
    keys_.refuse_unread(architecture_);
    if (!rope_.empty()) config_["rope_scaling"] = object_of(rope_);
    result_.json = object_of(config_);
    return result_;
  }

 private:
  template <class T>
  void set(const char* setting, const T& value) {
    config_[setting] = text("{}", value);
  }

  void apply(const GgufKeyRule& rule, Members& members) {
    if (rule.setting.empty()) return void(keys_.whole(rule.key));
    const Json value = keys_[rule.key];
    const bool is_unset = !value || (!rule.fallback.empty() && value.is_number() && value.number() == 0);
    if (!is_unset || !rule.fallback.empty())
      members[std::string(rule.setting)] = is_unset ? std::string(rule.fallback) : value.dump();
  }

  // Whether the name of any layer's tensor has `part` in it, and ends so.
  bool has_tensor(std::string_view part, std::string_view end) const {
    return std::ranges::any_of(model_.tensors(), [&](const auto& tensor) {
      return tensor.first.starts_with("blk.") && tensor.first.ends_with(end) &&
             tensor.first.find(part) != std::string::npos;
    });
  }

  void read_vocabulary() {
    const StoredTensor* embedding = model_.find("token_embd.weight");
    require(embedding != nullptr, "{}: tensor token_embd.weight is missing{}", model_.name(),
            model_.tensors().empty() ? ": the file has no weights at all" : "");
    const int64_t size = embedding->elements / embedding->extents.back();
    set("vocab_size", size);
    set("tie_word_embeddings", model_.find("output.weight") == nullptr);
    config_["eos_token_id"] = list_of(gguf_end_tokens(model_.first(), size));
    const std::optional<int64_t> begin = model_.first().integer("tokenizer.ggml.bos_token_id");
    if (begin && 0 <= *begin && *begin < size) set("bos_token_id", *begin);
  }

  // block_count includes the layers for multi-token prediction, unless an early converter left them out.
  void read_layers() {
    result_.layers = result_.stored_layers = keys_.size("block_count");
    if (const Json extra = keys_["nextn_predict_layers"]) {
      const int64_t rest = result_.layers - extra.integer(0, result_.layers - 1);
      const bool is_ordinary = model_.find(text("blk.{}.attn_norm.weight", rest)) != nullptr &&
                               model_.find(text("blk.{}.nextn.eh_proj.weight", rest)) == nullptr;
      if (!is_ordinary) result_.layers = rest;
      require(rest == result_.stored_layers || has_tensor("blk.0.", ""),
              "{}: the file holds only the layers for multi-token prediction (MTP), not the model",
              model_.name());
    }
    set("num_hidden_layers", result_.layers);
  }

  void read_rope_scaling() {
    if (const StoredTensor* divisors = model_.find("rope_freqs.weight")) read_divisors(*divisors);
    const Json type = keys_["rope.scaling.type"];
    const Json older_factor = keys_["rope.scale_linear"];
    const Json factor = keys_["rope.scaling.factor"] ? keys_["rope.scaling.factor"] : older_factor;
    const Json original = keys_["rope.scaling.original_context_length"];
    const std::string name = type ? type.string() : "linear";
    if (name != "none" && name != "linear" && name != "yarn")
      type.refuse_because("the supported RoPE types are none, linear and yarn");
    if (name != "yarn") keys_.expect("rope.scaling.attn_factor", 1, "only YaRN may scale the rotation");
    if (name == "none" || (name == "linear" && (factor.is_off() || factor.number() == 1))) return;

    rope_["rope_type"] = Json::quote(name);
    rope_["factor"] = factor.is_off() ? "1.0" : factor.dump();
    if (!original.is_off()) rope_["original_max_position_embeddings"] = original.dump();
    if (name == "yarn") read_yarn();
  }

  void read_yarn() {
    apply({"rope.scaling.yarn_beta_fast", "beta_fast"}, rope_);
    apply({"rope.scaling.yarn_beta_slow", "beta_slow"}, rope_);
    apply({"rope.scaling.yarn_ext_factor", "extrapolation_factor"}, rope_);
    apply({"rope.scaling.attn_factor", "attn_factor"}, rope_);
    // The converter writes two settings under this one key. attention_factor replaces YaRN's scale, which is
    // above 1. attn_factor multiplies that scale, and models use it to take the scale back.
    if (const Json scale = keys_["rope.scaling.yarn_attn_factor"]; !scale.is_off() && scale.number() != 1) {
      if (!rope_.emplace(scale.number() > 1 ? "attention_factor" : "attn_factor", scale.dump()).second)
        scale.refuse_because("rope.scaling.attn_factor is set too");
    }
  }

  // This tensor is all that a file keeps of Llama 3's scaling.
  void read_divisors(const StoredTensor& stored) {
    require(stored.dtype && is_float(*stored.dtype) && stored.elements <= int64_t{kMaxJsonItems},
            "{}: tensor rope_freqs.weight must hold at most {} floats, got {} of {}", model_.name(),
            kMaxJsonItems, stored.elements, stored.format);
    std::vector<float> divisors(stored.elements);
    widen(stored.bytes.data(), *stored.dtype, stored.elements, divisors.data());
    require(std::ranges::all_of(divisors, [](float one) { return std::isfinite(one) && one > 0; }),
            "{}: the values of tensor rope_freqs.weight must be positive and finite", model_.name());
    rope_["rope_type"] = Json::quote("default");
    rope_["frequency_divisors"] = list_of(divisors);
  }

  void read_grouped() {
    result_.heads = keys_.size("attention.head_count");
    const Json kv_heads = keys_.of_layers("attention.head_count_kv", result_.linear.in_layer);
    result_.kv_heads = kv_heads ? kv_heads.integer(1, Config::kMaxSize) : result_.heads;
    const int64_t width = result_.head_width =
        keys_.size_or("attention.key_length", keys_.size("embedding_length") / result_.heads);
    if (width == 0) keys_["attention.head_count"].refuse_as_not("at most embedding_length");
    keys_.expect("attention.value_length", static_cast<double>(width),
                 text("values must be as wide as keys, {}", width));
    set("num_key_value_heads", result_.kv_heads);
    set("head_dim", width);
    set("attention_bias", has_tensor(".attn_", ".bias"));
    if (has_tensor(".ffn_", ".bias")) set("mlp_bias", true);
  }

  void read_layer_types() {
    if (result_.layers > int64_t{kMaxJsonItems})
      keys_["block_count"].refuse_as_not(text("at most {}", kMaxJsonItems));
    std::vector<std::string> types;
    for (int64_t layer = 0; layer < result_.layers; ++layer) {
      const std::string start = text("blk.{}.ssm_", layer);
      const auto next = model_.tensors().lower_bound(start);
      const bool is_linear = next != model_.tensors().end() && next->first.starts_with(start);
      result_.linear.in_layer.push_back(is_linear);
      types.push_back(Json::quote(is_linear ? "linear_attention" : "full_attention"));
    }
    config_["layer_types"] = list_of(types);
  }

  // The keys of linear attention have the names of Mamba's.
  void read_hybrid() {
    GgufSettings::Linear& linear = result_.linear;
    linear.key_heads = keys_.size("ssm.group_count");
    linear.value_heads = keys_.size("ssm.time_step_rank");
    linear.key_width = keys_.size("ssm.state_size");
    linear.value_width = keys_.size("ssm.inner_size") / linear.value_heads;
    if (linear.value_heads % linear.key_heads != 0)
      keys_["ssm.time_step_rank"].refuse_as_not(text("a multiple of ssm.group_count, {}", linear.key_heads));
    if (linear.values() != keys_.size("ssm.inner_size"))
      keys_["ssm.inner_size"].refuse_as_not(text("a multiple of ssm.time_step_rank, {}", linear.value_heads));
    // Only Ollama writes this key.
    linear.is_tiled = keys_["ssm.v_head_reordered"].boolean_or(architecture_.name != "qwen3next") &&
                      linear.value_heads > linear.key_heads;
    set("linear_num_key_heads", linear.key_heads);
    set("linear_num_value_heads", linear.value_heads);
    set("linear_key_head_dim", linear.key_width);
    set("linear_value_head_dim", linear.value_width);
    const int64_t rotated = keys_["rope.dimension_count"].integer(2, result_.head_width);
    set("partial_rotary_factor", static_cast<double>(rotated) / static_cast<double>(result_.head_width));
  }

  // Where kv_b is split, the plain lengths describe the absorbed form.
  void read_latent() {
    const int64_t keys = keys_.size_or("attention.key_length_mla", keys_.size("attention.key_length"));
    set("qk_nope_head_dim", keys - keys_.size("rope.dimension_count"));
    set("v_head_dim", keys_.size_or("attention.value_length_mla", keys_.size("attention.value_length")));
    // Only V3's router has a bias, and V2's files name no function.
    read_scoring(has_tensor("", ".exp_probs_b.bias") ? "sigmoid" : "softmax");
    // The file has a tenth of mscale_all_dim. It lacks mscale, which DeepSeek sets to the same.
    if (const Json tenth = keys_["rope.scaling.yarn_log_multiplier"]; !tenth.is_off() && !rope_.empty()) {
      if (std::fabs(tenth.number()) > 1e6) tenth.refuse_as_not("at most 1e6");
      rope_["mscale"] = rope_["mscale_all_dim"] = text("{}", static_cast<float>(10 * tenth.number()));
    }
  }

  void read_compressed() {
    keys_.expect("attention.value_length", static_cast<double>(keys_.size("attention.key_length")),
                 "an entry is both key and value");
    const Json ratios = keys_.whole("attention.compress_ratios");
    if (!ratios.is_list()) ratios.refuse_as_not("a list");
    config_["compress_ratios"] = ratios.dump();
    const Json limit = keys_["swiglu_clamp_exp"];
    keys_.expect("swiglu_clamp_shexp", limit ? limit.number() : 0,
                 "the shared expert must have the limit of the others, swiglu_clamp_exp");
    read_scoring("sqrtsoftplus");
  }

  void read_scoring(std::string_view fallback) {
    const Json function = keys_["expert_gating_func"];
    const double id = function ? function.number() : 0;
    if (id != 0 && id != 1 && id != 2 && id != 4)
      function.refuse_because("only 1 (softmax), 2 (sigmoid) and 4 (sqrtsoftplus) are known");
    config_["scoring_func"] = Json::quote(id == 0   ? fallback
                                          : id == 1 ? "softmax"
                                          : id == 2 ? "sigmoid"
                                                    : "sqrtsoftplus");
  }

  const GgufModel& model_;
  const GgufArchitecture& architecture_;
  Keys keys_;
  Members config_;
  Members rope_;  // the members of the config's rope_scaling
  GgufSettings result_;
};

}  // namespace

GgufSettings GgufSettings::of(const GgufModel& model) { return Translation(model).run(); }

}  // namespace farspan
