#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/shard.h"
#include "core/function_ref.h"

namespace farspan {

// The files of a checkpoint, in one folder and one format. Each is opened when it is first needed.
// Checkpoint describes the methods that it passes on. Thread-safe.
class Shards {
 public:
  Shards(std::filesystem::path folder, std::set<std::string> files, Shard::Parser parser);

  const std::filesystem::path& folder() const { return folder_; }
  const TensorFile& open(const std::string& file) const;

  void release(const Tensor& part) const;
  std::string identity() const;
  std::map<std::string, std::string_view> headers() const;
  std::map<std::string, Digest> samples() const;
  void read_unchanged(FunctionRef<void()> body) const;

 private:
  std::unique_ptr<Shard> make(const std::string& file) const;
  void require_unchanged() const;

  std::filesystem::path folder_;
  std::set<std::string> files_;
  Shard::Parser parser_;
  mutable std::mutex mutex_;  // guards open_
  mutable std::map<std::string, std::unique_ptr<Shard>> open_;
};

}  // namespace farspan
