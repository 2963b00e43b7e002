#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.h"
#include "farspan/tensor.h"

namespace farspan {

// The tensors of a model folder: one safetensors file or the shards of an index, mapped and not read.
// A shard is opened when it is first needed, so a folder with some shards serves the tensors in those.
// Thread-safe.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  // The number of values in all tensors. Opens every shard, and so reports any that is missing or damaged.
  int64_t parameters() const;

  bool contains(std::string_view name) const { return shard_of_.contains(name); }
  // A view that lives as long as the checkpoint, at any alignment. Refuses a format that DType lacks.
  Tensor tensor(std::string_view name) const;
  // Gives back the memory that reading a dense part of a tensor took. It stays readable.
  void release(const Tensor& part) const;
  // Of the shards that have been needed so far. It changes when they do.
  std::string identity() const;

 private:
  const SafetensorsFile& shard(const std::string& file) const;

  std::filesystem::path folder_;
  std::map<std::string, std::string, std::less<>> shard_of_;  // tensor -> file name
  mutable std::mutex mutex_;                                  // guards open_shards_
  mutable std::map<std::string, std::unique_ptr<SafetensorsFile>> open_shards_;
};

}  // namespace farspan
