#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"

namespace farspan {

// A model's config.json, or a GGUF file's keys in its terms, with typed reads whose errors name the key.
class Config {
 public:
  // No count or width may be larger, so that a product of two cannot overflow.
  static constexpr int64_t kMaxSize = int64_t{1} << 24;

  // `model` is a folder or a GGUF file. `overrides` is empty or a JSON object, whose keys replace those of
  // the file. Refuses an adapter.
  static Config load(const std::filesystem::path& model, std::string_view overrides = {});
  static Config parse(std::string_view json, std::string_view overrides = {});

  Json operator[](std::string_view key) const { return any_of({key}); }
  // A setting with several spellings, the preferred one first; "a.b" is member b of a. An override in any
  // spelling, even a null, hides the file's value in all of them. It may stand in text_config.
  Json any_of(std::initializer_list<std::string_view> spellings) const;

  int64_t size(std::string_view key) const { return (*this)[key].integer(1, kMaxSize); }
  int64_t size_or(std::string_view key, int64_t fallback) const {
    return (*this)[key] ? size(key) : fallback;
  }

  bool is_overridden(std::string_view key) const {
    return overrides_[key].is_written() || overrides_["text_config"][key].is_written();
  }
  // It is empty if the config was parsed from text, or comes from a GGUF file.
  const std::filesystem::path& folder() const { return folder_; }
  bool is_of_gguf() const { return is_of_gguf_; }

  // The file and the overrides as they were read, in a canonical form.
  std::string identity() const { return file_.dump() + overrides_.dump(); }
  // The file with the overrides laid over it, and with these end-of-text ids.
  std::string as_json(const std::vector<int32_t>& eos_tokens) const;

  // Call this after a model has read its settings. It refuses an override that the model did not read and the
  // file lacks, since that is a typo.
  void refuse_stray_overrides() const;

 private:
  Config(Json file, std::string_view overrides);

  Json file_;
  Json overrides_;
  std::filesystem::path folder_;
  bool is_of_gguf_ = false;
  // Top-level keys. The end-of-text ids are read only after the weights, if at all.
  mutable std::set<std::string> asked_for_{"eos_token_id"};
};

// The end-of-text ids of an override, else those of generation_config.json, else those of the config. A
// GGUF file has its own.
std::vector<int32_t> read_eos_tokens(const std::filesystem::path& folder, const Config& config);

}  // namespace farspan
