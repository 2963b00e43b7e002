#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "farspan/engine.h"
#include "inspect/raw_folder.h"
#include "platform/output_file.h"

namespace farspan {

// Writes the taps of one layer and one request as a raw folder. No file of it changes before `close`,
// which refuses to replace one that Farspan did not write.
class RawWriter {
 public:
  // The pattern of the layer's taps that it takes. It also takes kAnglesTap.
  static std::string pattern_for(int64_t layer);

  // Makes the folder if need be.
  RawWriter(const std::filesystem::path& folder, int64_t layer, int64_t start_position);

  void add(const Tap& tap);
  void close(const Config& config, const Checkpoint& checkpoint, int64_t heads,
             std::span<const Token> tokens);

 private:
  OutputFile& file(const std::string& name);
  void write(const std::string& name, std::span<const float> values, int64_t first);

  std::filesystem::path folder_;
  RawShape shape_;
  std::map<std::string, OutputFile> files_;
};

}  // namespace farspan
