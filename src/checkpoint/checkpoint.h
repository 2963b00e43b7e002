#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.h"
#include "core/digest.h"
#include "core/function_ref.h"
#include "farspan/tensor.h"
#include "formats/weight.h"

namespace farspan {

class Shard;

// The tensors of a model folder: one safetensors file or the shards of an index, mapped and not read.
// A shard is opened when it is first needed, so a folder with some shards serves the tensors in those.
// Thread-safe.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);
  ~Checkpoint();

  const std::filesystem::path& folder() const { return folder_; }

  // The number of values in all tensors. Opens every shard, and so reports any that is missing or damaged.
  int64_t parameters() const;

  bool contains(std::string_view name) const { return shard_of_.contains(name); }
  // A view that lives as long as the checkpoint, at any alignment. Refuses a format that DType lacks.
  Tensor tensor(std::string_view name) const;
  // Returns a matrix that no plain view can give: one of blocks, or one whose rows are stored in another
  // order.
  std::optional<Weight> matrix(std::string_view /*name*/) const { return std::nullopt; }
  // Gives back the memory that reading a dense part of a tensor took. It stays readable.
  void release(const Tensor& part) const;
  // Identifies the shards that have been opened so far, and changes when their contents do.
  std::string identity() const;
  // The safetensors headers of the open shards, by file name.
  std::map<std::string, std::string_view> headers() const;
  // By name, a digest of each shard that can be read, needed or not. It is the same for a copy on any host,
  // and covers the header and a sample of the tensors: 16 MiB of the whole checkpoint.
  std::map<std::string, Digest> samples() const;

  // Runs `body`, which reads tensors. If a shard has been modified or truncated by the time that it ends, its
  // results are invalid, and this throws a FileError that names the shard.
  void read_unchanged(FunctionRef<void()> body) const;

 private:
  const SafetensorsFile& shard(const std::string& file) const;
  void require_unchanged() const;

  std::filesystem::path folder_;
  std::map<std::string, std::string, std::less<>> shard_of_;  // tensor -> file name
  std::set<std::string> files_;
  mutable std::mutex mutex_;  // guards open_shards_
  mutable std::map<std::string, std::unique_ptr<Shard>> open_shards_;
};

}  // namespace farspan
