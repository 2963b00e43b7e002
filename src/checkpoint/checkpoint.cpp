#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/json.h"
#include "checkpoint/shard.h"
#include "core/error.h"

namespace farspan {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

constexpr int64_t kSampleBlocks = 4096;  // of all shards together

int64_t sample_blocks_each(const std::set<std::string>& files) {
  return std::max<int64_t>(kSampleBlocks / std::ssize(files), 1);
}

std::string shard_name(const Json& entry) {
  std::string name = entry.string();
  const std::filesystem::path path = name;
  const bool leaves = path.is_absolute() || std::count(path.begin(), path.end(), "..") > 0;
  if (name.empty() || leaves || name.find('\0') != std::string::npos) {
    entry.refuse_as_not("the name of a file in the model's folder");
  }
  return name;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder) : folder_(std::filesystem::absolute(folder)) {
  // With both, transformers too takes the single file.
  if (is_listed(folder_ / kSingleFile)) {
    files_.insert(kSingleFile);
    for (const auto& [name, tensor] : shard(kSingleFile).tensors()) shard_of_.emplace(name, kSingleFile);
  } else if (is_listed(folder_ / kIndexFile)) {
    const Json map = Json::read(folder_ / kIndexFile, Json::Blame::file)["weight_map"];
    if (!map) map.refuse_as_not("an object");
    for (const std::string& name : map.keys()) shard_of_.emplace(name, shard_name(map[name]));
    for (const auto& [name, file] : shard_of_) files_.insert(file);
  } else {
    refuse_file(
        "{}: both {} and {} are missing; weights in other formats, such as .bin and GGUF, are not read",
        folder.string(), kSingleFile, kIndexFile);
  }
}

Checkpoint::~Checkpoint() = default;

int64_t Checkpoint::parameters() const {
  int64_t count = 0;
  for (const auto& [name, file] : shard_of_) {
    const SafetensorsFile::Tensors& tensors = shard(file).tensors();
    if (const auto found = tensors.find(name); found != tensors.end()) count += found->second.elements;
  }
  return count;
}

Tensor Checkpoint::tensor(std::string_view name) const {
  const auto listed = shard_of_.find(name);
  if (listed == shard_of_.end()) refuse("{}: tensor {} is missing", folder_.string(), name);
  const SafetensorsFile::Tensors& tensors = shard(listed->second).tensors();
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    refuse_file("{}: tensor {} is missing, though {} puts it here", (folder_ / listed->second).string(), name,
                kIndexFile);
  }
  const StoredTensor& stored = found->second;
  if (!stored.dtype) {
    refuse(
        "tensor {} has dtype {}, which is not supported; weights must be BF16, F16, F32, F8_E4M3, or FP4 as "
        "I8",
        name, stored.format);
  }
  require(stored.extents.size() <= Shape::kMaxRank, "tensor {} has {} axes, over the limit of {}", name,
          stored.extents.size(), Shape::kMaxRank);
  return Tensor::dense(stored.bytes.data(), *stored.dtype, Shape(stored.extents));
}

void Checkpoint::release(const Tensor& part) const {
  // Some columns of a matrix lie all over it.
  const int64_t bytes =
      part.rank() == 2 ? part.shape[0] * part.strides[0] * size_of(part.dtype) : part.bytes();
  const std::scoped_lock lock(mutex_);
  for (const auto& [file, shard] : open_shards_) shard->file().mapping().release(part.data, bytes);
}

std::string Checkpoint::identity() const {
  const std::scoped_lock lock(mutex_);
  std::string identity;
  for (const auto& [file, shard] : open_shards_)
    identity += text("{} {} {}\n", file, shard->sample().hex(), shard->identity());
  return identity;
}

std::map<std::string, std::string_view> Checkpoint::headers() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string_view> headers;
  for (const auto& [file, shard] : open_shards_) headers.emplace(file, shard->file().header());
  return headers;
}

std::map<std::string, Digest> Checkpoint::samples() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Digest> samples;
  for (const auto& [file, shard] : open_shards_) samples.emplace(file, shard->sample());
  for (const std::string& file : files_) {
    try {
      if (!samples.contains(file))
        samples.emplace(file, Shard(folder_ / file, sample_blocks_each(files_)).sample());
    } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): nobody here needs it
    }
  }
  return samples;
}

void Checkpoint::read_unchanged(FunctionRef<void()> body) const {
  FaultGuard::take_signal();
  require_unchanged();
  try {
    body();
  } catch (const std::exception&) {
    require_unchanged();  // that would be the true cause
    throw;
  }
  require_unchanged();
}

void Checkpoint::require_unchanged() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [file, shard] : open_shards_) {
    shard->require_unchanged();
    shard->sample();  // for later checks to compare with
  }
}

const SafetensorsFile& Checkpoint::shard(const std::string& file) const {
  const std::scoped_lock lock(mutex_);
  auto found = open_shards_.find(file);
  if (found == open_shards_.end())
    found =
        open_shards_.emplace(file, std::make_unique<Shard>(folder_ / file, sample_blocks_each(files_))).first;
  return found->second->file();
}

}  // namespace farspan
