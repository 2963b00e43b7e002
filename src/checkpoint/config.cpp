#include "checkpoint/config.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "checkpoint/folder.h"
#include "checkpoint/gguf/settings.h"
#include "core/error.h"
#include "core/text.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

// A multimodal model has its settings in text_config. Where both levels have one of these, the outer wins.
constexpr std::string_view kOuterKeys[] = {"model_type", "architectures", "tie_word_embeddings"};

Json follow(const Json& object, std::string_view path) {
  const size_t dot = path.find('.');
  return dot == std::string_view::npos ? object[path]
                                       : follow(object[path.substr(0, dot)], path.substr(dot + 1));
}

// The first spelling that has a value, else the first that is written as null.
std::optional<Json> find(const Json& object, std::initializer_list<std::string_view> spellings) {
  std::optional<Json> null;
  for (const std::string_view spelling : spellings) {
    Json value = follow(object, spelling);
    if (value) return value;
    if (value.is_written() && !null) null = value;
  }
  return null;
}

std::vector<int32_t> token_ids(const Json& ids) {
  std::vector<int32_t> tokens;
  if (!ids) return tokens;
  for (const Json& id : ids.is_list() ? ids.items() : std::vector{ids}) {
    const int64_t token = id.integer(-1, std::numeric_limits<int32_t>::max());
    if (token >= 0) tokens.push_back(static_cast<int32_t>(token));  // Converters write -1 for no token.
  }
  return tokens;
}

}  // namespace

Config::Config(Json file, std::string_view overrides)
    : file_(std::move(file)),
      overrides_(Json::parse(overrides.empty() ? "{}" : overrides, "hf_overrides", Json::Blame::argument)) {}

Config Config::load(const std::filesystem::path& model, std::string_view overrides) {
  if (const std::filesystem::path file = find_gguf(model); !file.empty()) {
    Config config(Json::parse(GgufSettings::of(GgufModel(file)).json, file.string(), Json::Blame::argument),
                  overrides);
    config.is_of_gguf_ = true;
    return config;
  }
  refuse_adapter_files(model);
  Config config(Json::read(model / "config.json", Json::Blame::argument), overrides);
  config.folder_ = model;
  return config;
}

Config Config::parse(std::string_view json, std::string_view overrides) {
  return {Json::parse(json, "config.json", Json::Blame::argument), overrides};
}

Json Config::any_of(std::initializer_list<std::string_view> spellings) const {
  for (const std::string_view spelling : spellings)
    asked_for_.emplace(spelling.substr(0, spelling.find('.')));
  for (const Json& source : {overrides_, file_}) {
    const Json text_model = source["text_config"];
    const bool is_outer = std::ranges::count(kOuterKeys, *spellings.begin()) > 0;
    const std::optional<Json> outer = find(source, spellings);
    const std::optional<Json> inner = text_model ? find(text_model, spellings) : std::nullopt;
    // A null at one level leaves the other level's value.
    if (outer && (!inner || (*outer && (is_outer || !*inner)))) return *outer;
    if (inner) return *inner;
  }
  return follow(file_["text_config"] ? file_["text_config"] : file_, *spellings.begin());
}

std::string Config::as_json(const std::vector<int32_t>& eos_tokens) const {
  std::map<std::string, std::string> values;
  for (const Json& object : {file_, overrides_}) {
    for (const std::string& key : object.keys()) values[key] = object[key].dump();
  }
  std::vector<std::string> parts;
  for (const int32_t token : eos_tokens) parts.push_back(std::to_string(token));
  values["eos_token_id"] = text("[{}]", joined(parts));
  parts.clear();
  for (const auto& [key, value] : values) parts.push_back(text("{}: {}", Json::quote(key), value));
  return text("{{{}}}", joined(parts));
}

void Config::refuse_stray_overrides() const {
  const auto refuse_if_stray = [&](const Json& overrides, const std::string& key) {
    if (!asked_for_.contains(key) && !file_[key].is_written() && !file_["text_config"][key].is_written())
      overrides[key].refuse_because("config.json has no such key, and this model reads none of that name");
  };
  for (const std::string& key : overrides_.keys()) {
    refuse_if_stray(overrides_, key);
  }
  for (const std::string& key : overrides_["text_config"].keys())
    refuse_if_stray(overrides_["text_config"], key);
}

std::vector<int32_t> read_eos_tokens(const std::filesystem::path& folder, const Config& config) {
  const std::filesystem::path path = folder / "generation_config.json";
  if (!config.is_of_gguf() && is_listed(path) && !config.is_overridden("eos_token_id")) {
    const Json ids = Json::read(path, Json::Blame::argument)["eos_token_id"];
    if (ids) return token_ids(ids);
  }
  return token_ids(config["eos_token_id"]);
}

}  // namespace farspan
