#pragma once

// `farspan trace`: given tokens through as much of a model as its taps need.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "farspan/engine.h"
#include "models/weights.h"

namespace farspan {

struct ReplayOptions {
  std::string taps = "*";
  std::vector<int64_t> layers{};  // the layers whose taps are kept; empty means all
  bool raw = false;               // a raw folder of one layer, by default the first
  int64_t decode = 0;             // last tokens that go through the cache one by one
  int64_t start_position = 0;
  std::string round{};  // "bfloat16" or "float16": after each tap
};

// What a replay records, and so how much of the model it loads. It follows from the config alone.
struct ReplayScope {
  ReplayScope(const std::filesystem::path& folder, const EngineOptions& engine, const ReplayOptions& options);

  std::vector<std::string> taps;
  LayerRange layer_range;
  int64_t vocab_size = 0;
};

// Throws FileError if a replay may not write there, and changes nothing.
void check_replay_output(const std::filesystem::path& output, const ReplayOptions& options);

// `on_progress` is given the number of tokens done after each step. Returns false if interrupted, and then
// leaves `output` as it was.
bool replay(const std::filesystem::path& folder, EngineOptions engine, const ReplayOptions& options,
            std::span<const Token> tokens, const std::filesystem::path& output,
            const std::function<void(int64_t)>& on_progress, const Interrupt& interrupt);

}  // namespace farspan
