#pragma once

// One GQA layer's attention as bare bfloat16 files; docs/inspecting.md has the format.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "farspan/tensor.h"
#include "platform/mapped_file.h"

namespace farspan {

// What shape.txt says.
struct RawShape {
  static constexpr int kVersion = 1;

  static RawShape read(const std::filesystem::path& folder);
  std::string lines() const;

  int64_t tokens = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  double eps = 0;
  double theta = 0;
  int64_t layer = -1;  // -1 if it is not stated
  int64_t start_position = 0;
  bool scaled_rope = false;  // if set, RoPE's table does not follow from theta alone
};

struct RawFile {
  enum class Role : uint8_t { stage, weight, optional_weight };

  std::string name;  // without ".bin"
  Shape shape;
  Role role = Role::stage;
  std::string_view in_layer{};  // a weight's name in a checkpoint
};

// The weights, and then the stages in forward order.
std::vector<RawFile> raw_files(const RawShape& shape);

class RawFolder {
 public:
  enum class Need : uint8_t { nothing, stages, stages_and_weights };

  // Checks the size of every file that is there, and names all that are needed and missing.
  RawFolder(const std::filesystem::path& folder, Need need);

  const RawShape& shape() const { return shape_; }
  // The list is empty without token_ids.bin.
  const std::vector<int32_t>& tokens() const { return tokens_; }
  // The tensor is bf16, or absent if its file is.
  Tensor tensor(const std::string& name) const {
    return tensors_.contains(name) ? tensors_.at(name) : Tensor{};
  }
  const std::vector<std::string>& missing() const { return missing_; }

 private:
  void read_tokens(const std::filesystem::path& path);

  RawShape shape_;
  std::vector<int32_t> tokens_;
  std::map<std::string, MappedFile> files_;
  std::map<std::string, Tensor> tensors_;
  std::vector<std::string> missing_;  // file names, except those of optional weights
};

}  // namespace farspan
