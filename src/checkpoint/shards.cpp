#include "checkpoint/shards.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

constexpr int64_t kSampleBlocks = 4096;  // blocks of bytes sampled from all shards together

}  // namespace

Shards::Shards(std::filesystem::path folder, std::set<std::string> files, Shard::Parser parser)
    : folder_(std::move(folder)), files_(std::move(files)), parser_(parser) {}

std::unique_ptr<Shard> Shards::make(const std::string& file) const {
  return std::make_unique<Shard>(folder_ / file, std::max<int64_t>(kSampleBlocks / std::ssize(files_), 1),
                                 parser_);
}

const TensorFile& Shards::open(const std::string& file) const {
  const std::scoped_lock lock(mutex_);
  auto found = open_.find(file);
  if (found == open_.end()) found = open_.emplace(file, make(file)).first;
  return found->second->file();
}

void Shards::release(const Tensor& part) const {
  // Some columns of a matrix lie all over it.
  const int64_t bytes =
      part.rank() == 2 ? part.shape[0] * part.strides[0] * size_of(part.dtype) : part.bytes();
  const std::scoped_lock lock(mutex_);
  for (const auto& [file, shard] : open_) shard->file().mapping().release(part.data, bytes);
}

std::string Shards::identity() const {
  const std::scoped_lock lock(mutex_);
  std::string identity;
  for (const auto& [file, shard] : open_)
    identity += text("{} {} {}\n", file, shard->sample().hex(), shard->identity());
  return identity;
}

std::map<std::string, std::string_view> Shards::headers() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string_view> headers;
  for (const auto& [file, shard] : open_) headers.emplace(file, shard->file().header());
  return headers;
}

std::map<std::string, Digest> Shards::samples() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Digest> samples;
  for (const auto& [file, shard] : open_) samples.emplace(file, shard->sample());
  for (const std::string& file : files_) {
    try {
      if (!samples.contains(file)) samples.emplace(file, make(file)->sample());
    } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): nobody here needs it
    }
  }
  return samples;
}

void Shards::read_unchanged(FunctionRef<void()> body) const {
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

void Shards::require_unchanged() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [file, shard] : open_) {
    shard->require_unchanged();
    shard->sample();  // later checks compare with this sample
  }
}

}  // namespace farspan
