#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/shards.h"
#include "formats/weight.h"

namespace farspan {

// Finds a checkpoint's tensors in files of one format. Checkpoint describes the methods.
class CheckpointReader {
 public:
  virtual ~CheckpointReader() = default;

  virtual const Shards& shards() const = 0;
  virtual int64_t parameters() const = 0;
  virtual bool contains(std::string_view name) const = 0;
  virtual Tensor tensor(std::string_view name) const = 0;
  virtual std::optional<Weight> matrix(std::string_view /*name*/) const { return std::nullopt; }
  virtual std::string weight_types() const { return ""; }
};

std::unique_ptr<CheckpointReader> safetensors_reader(const std::filesystem::path& folder);
// `file` is any part of the model.
std::unique_ptr<CheckpointReader> gguf_reader(const std::filesystem::path& file);

}  // namespace farspan
