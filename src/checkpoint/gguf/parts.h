#pragma once

// From the path that a user gives to the files of one GGUF model.

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"
#include "checkpoint/shards.h"

namespace farspan {

constexpr int64_t kMaxGgufParts = 4096;

// Returns `model` if it is a file, or the GGUF model of a folder that has no other and no safetensors.
// Otherwise the result is empty.
std::filesystem::path find_gguf(const std::filesystem::path& model);
// Throws FileError, with their names, if a folder has more than one GGUF model.
void refuse_several_ggufs(const std::filesystem::path& folder);

// The paths of all parts of the model that `file` is one of, in order. They need not exist.
std::vector<std::filesystem::path> gguf_parts(const std::filesystem::path& file);

// All parts of a model, opened and checked against each other.
class GgufModel {
 public:
  using Tensors = std::map<std::string, const StoredTensor*, std::less<>>;

  // `file` is any part. Refuses a file that holds no model, such as an adapter.
  explicit GgufModel(const std::filesystem::path& file) : GgufModel(gguf_parts(file)) {}

  const Shards& shards() const { return shards_; }
  // Only this part has the model's keys.
  const GgufFile& first() const { return *first_; }
  std::string name() const { return first_->path().string(); }
  const Tensors& tensors() const { return tensors_; }
  // Returns null for a tensor that is absent.
  const StoredTensor* find(std::string_view tensor) const;

 private:
  explicit GgufModel(const std::vector<std::filesystem::path>& parts);

  Shards shards_;
  const GgufFile* first_ = nullptr;
  Tensors tensors_;
};

}  // namespace farspan
