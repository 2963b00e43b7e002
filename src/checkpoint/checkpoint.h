#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/digest.h"
#include "core/function_ref.h"
#include "farspan/tensor.h"
#include "formats/weight.h"

namespace farspan {

class CheckpointReader;

// The tensors of a model under transformers' names, mapped and not read. They are in safetensors or in GGUF,
// in one file or in several shards. Thread-safe.
class Checkpoint {
 public:
  // `model` is a folder, or any part of a GGUF file.
  explicit Checkpoint(const std::filesystem::path& model);
  ~Checkpoint();

  // The folder that holds the shards.
  const std::filesystem::path& folder() const;
  // It is empty for safetensors.
  const std::filesystem::path& gguf_file() const { return gguf_file_; }

  // The number of values in all tensors. Opens every shard, and so reports any that is missing or damaged.
  int64_t parameters() const;
  // A GGUF file's types by their share of its bytes, such as "Q4_K 73%, Q6_K 27%". Empty for safetensors.
  std::string weight_types() const;

  bool contains(std::string_view name) const;
  // A view that lives as long as the checkpoint, at any alignment. Refuses a format that DType lacks. A small
  // tensor of blocks, or with its rows in another order, is copied to float32.
  Tensor tensor(std::string_view name) const;
  // Returns a matrix that no plain view can give: one of blocks, or one whose rows are stored in another
  // order.
  std::optional<Weight> matrix(std::string_view name) const;
  // Gives back the memory that reading a dense part of a tensor took. It stays readable.
  void release(const Tensor& part) const;
  // Identifies the shards that have been opened so far, and changes when their contents do.
  std::string identity() const;
  // The headers of the open shards, by file name.
  std::map<std::string, std::string_view> headers() const;
  // By name, a digest of each shard that can be read, needed or not. It is the same for a copy on any host,
  // and covers the header and a sample of the tensors: 16 MiB of the whole checkpoint.
  std::map<std::string, Digest> samples() const;

  // Runs `body`, which reads tensors. If a shard has been modified or truncated by the time that it ends, its
  // results are invalid, and this throws a FileError that names the shard.
  void read_unchanged(FunctionRef<void()> body) const;

 private:
  std::filesystem::path gguf_file_;
  std::unique_ptr<const CheckpointReader> reader_;
};

}  // namespace farspan
