#include <algorithm>

#include "checkpoint/gguf/parts.h"
#include "checkpoint/json.h"
#include "checkpoint/reader.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"

namespace farspan {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::string shard_name(const Json& entry) {
  std::string name = entry.string();
  const std::filesystem::path path = name;
  const bool leaves = path.is_absolute() || std::count(path.begin(), path.end(), "..") > 0;
  if (name.empty() || leaves || name.find('\0') != std::string::npos) {
    entry.refuse_as_not("the name of a file in the model's folder");
  }
  return name;
}

// One safetensors file or the shards of an index. A folder with some shards serves the tensors in those.
class SafetensorsReader final : public CheckpointReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& folder)
      : folder_(std::filesystem::absolute(folder)) {
    // With both, transformers too takes the single file.
    if (is_listed(folder_ / kSingleFile)) {
      shards_.emplace(folder_, std::set<std::string>{kSingleFile}, Shard::parse<SafetensorsFile>);
      for (const auto& [name, tensor] : shards_->open(kSingleFile).tensors())
        shard_of_.emplace(name, kSingleFile);
    } else if (is_listed(folder_ / kIndexFile)) {
      const Json map = Json::read(folder_ / kIndexFile, Json::Blame::file)["weight_map"];
      if (!map) map.refuse_as_not("an object");
      std::set<std::string> files;
      for (const std::string& name : map.keys()) files.insert(shard_of_[name] = shard_name(map[name]));
      shards_.emplace(folder_, std::move(files), Shard::parse<SafetensorsFile>);
    } else {
      refuse_several_ggufs(folder);
      refuse_file(
          "{}: both {} and {} are missing, and there is no GGUF file; weights in other formats, such as "
          ".bin, "
          "are not read",
          folder.string(), kSingleFile, kIndexFile);
    }
  }

  const Shards& shards() const override { return *shards_; }

  int64_t parameters() const override {
    int64_t count = 0;
    for (const auto& [name, file] : shard_of_) {
      const TensorFile::Tensors& tensors = shards_->open(file).tensors();
      if (const auto found = tensors.find(name); found != tensors.end()) count += found->second.elements;
    }
    return count;
  }

  bool contains(std::string_view name) const override { return shard_of_.contains(name); }

  Tensor tensor(std::string_view name) const override {
    const auto listed = shard_of_.find(name);
    if (listed == shard_of_.end()) refuse("{}: tensor {} is missing", folder_.string(), name);
    const TensorFile::Tensors& tensors = shards_->open(listed->second).tensors();
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      refuse_file("{}: tensor {} is missing, though {} puts it here", (folder_ / listed->second).string(),
                  name, kIndexFile);
    }
    const StoredTensor& stored = found->second;
    if (!stored.dtype) {
      refuse(
          "tensor {} has dtype {}, which is not supported; weights must be BF16, F16, F32, F8_E4M3, or FP4 "
          "as "
          "I8",
          name, stored.format);
    }
    require(stored.extents.size() <= Shape::kMaxRank, "tensor {} has {} axes, over the limit of {}", name,
            stored.extents.size(), Shape::kMaxRank);
    return Tensor::dense(stored.bytes.data(), *stored.dtype, Shape(stored.extents));
  }

 private:
  std::filesystem::path folder_;
  std::map<std::string, std::string, std::less<>> shard_of_;  // tensor -> file name
  std::optional<Shards> shards_;
};

}  // namespace

std::unique_ptr<CheckpointReader> safetensors_reader(const std::filesystem::path& folder) {
  return std::make_unique<SafetensorsReader>(folder);
}

}  // namespace farspan
