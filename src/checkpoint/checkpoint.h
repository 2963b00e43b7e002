#pragma once

#include <cstdint>
#include <filesystem>

namespace farspan {

// The tensors of a model folder: one safetensors file or the shards of an index, mapped and not read.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  // The number of values in all tensors.
  int64_t parameters() const;
};

}  // namespace farspan
