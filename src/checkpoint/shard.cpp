#include "checkpoint/shard.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "checkpoint/file_identity.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

[[noreturn]] void refuse_with_errno(const std::filesystem::path& path) {
  refuse_file("{}: cannot be read: {}", path.string(), std::generic_category().message(errno));
}

// Each tensor has an equal part of the blocks. If there are more tensors than blocks, some have none.
std::vector<std::string_view> sampled_parts(const TensorFile& file, int64_t blocks) {
  const std::string_view whole = file.mapping().bytes();
  if (std::ssize(whole) <= blocks * Shard::kBlockBytes) return {whole};
  std::vector<std::string_view> parts{file.header()};
  const int64_t tensors = std::ssize(file.tensors());
  int64_t index = 0;
  for (const auto& [name, tensor] : file.tensors()) {
    const int64_t size = std::ssize(tensor.bytes);
    const int64_t quota = (index + 1) * blocks / tensors - index * blocks / tensors;
    ++index;
    const int64_t count = std::min(quota, ceil_div(size, Shard::kBlockBytes));
    const int64_t last = std::max<int64_t>(size - Shard::kBlockBytes, 0);
    for (int64_t i = 0; i < count; ++i)
      parts.push_back(tensor.bytes.substr(count > 1 ? last * i / (count - 1) : last / 2, Shard::kBlockBytes));
  }
  return parts;
}

}  // namespace

Shard::Descriptor::~Descriptor() { close(number); }

Shard::Shard(std::filesystem::path path, int64_t sample_blocks, Parser parser)
    : path_(std::move(path)),
      sample_blocks_(sample_blocks),
      descriptor_(open_for_reading(path_)),
      status_(status()),
      identity_(file_identity(path_, descriptor_.number)),
      mapping_(std::make_shared<MappedFile>(path_, descriptor_.number)),
      guard_(mapping_->bytes()),
      file_(parser(path_, mapping_)) {}

FileStatus Shard::status() const {
  const std::optional<FileStatus> found = FileStatus::of(descriptor_.number);
  if (!found) refuse_with_errno(path_);
  return *found;
}

// A read through the mapping would bring in far more than each block.
Digest Shard::read_sample() const {
  std::string sums;
  std::string block;
  for (const std::string_view part : sampled_parts(*file_, sample_blocks_)) {
    block.assign(part.size(), '\0');
    if (pread(descriptor_.number, block.data(), block.size(), part.data() - mapping_->bytes().data()) < 0)
      refuse_with_errno(path_);
    sums += Digest::of(block).hex();
  }
  return Digest::of(sums);
}

const Digest& Shard::sample() {
  if (!sample_) sample_ = read_sample();
  return *sample_;
}

void Shard::require_unchanged() {
  const FileStatus now = status();
  changed_ |= now.bytes != status_.bytes || now.modified != status_.modified;
  // chmod, a rename and a removal change this time alone. So does a write whose time is then set back.
  if (!changed_ && now.changed != status_.changed) {
    changed_ = sample_ && read_sample() != *sample_;
    status_.changed = now.changed;
  }
  if (changed_) {
    refuse_file(
        "{}: the file was changed while the model was loaded, so open the model again. To replace weights "
        "under a running engine, write a new file and rename it",
        path_.string());
  }
  if (guard_.has_faulted())
    refuse_file("{}: a read failed while the model was loaded; check its disk, and open the model again",
                path_.string());
}

}  // namespace farspan
