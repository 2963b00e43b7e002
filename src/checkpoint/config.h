#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace farspan {

// A model's config.json, with typed reads whose errors name the key.
class Config {
 public:
  // `overrides` is empty or a JSON object, whose keys replace those of the file.
  static Config load(const std::filesystem::path& folder, std::string_view overrides = {});
};

// The end-of-text ids of generation_config.json, else those of the config.
std::vector<int32_t> read_eos_tokens(const std::filesystem::path& folder, const Config& config);

}  // namespace farspan
