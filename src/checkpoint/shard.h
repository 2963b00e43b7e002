#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/tensor_file.h"
#include "core/digest.h"
#include "platform/fault_guard.h"
#include "platform/file_status.h"

namespace farspan {

// One file of a checkpoint. It stays open, so that a change shows whatever becomes of its name.
class Shard {
 public:
  using Parser = std::shared_ptr<const TensorFile> (*)(const std::filesystem::path&,
                                                       const std::shared_ptr<const MappedFile>&);
  // The parser of a format.
  template <class File>
  static std::shared_ptr<const TensorFile> parse(const std::filesystem::path& path,
                                                 const std::shared_ptr<const MappedFile>& mapping) {
    return std::make_shared<File>(path, mapping);
  }

  // A sample of the contents takes about so many blocks. Throws FileError.
  Shard(std::filesystem::path path, int64_t sample_blocks, Parser parser);
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;

  const TensorFile& file() const { return *file_; }
  // What the file system said of it when it was opened.
  const std::string& identity() const { return identity_; }
  // A digest of the header, and of blocks spread evenly over the tensors. A file no larger than those is read
  // whole.
  const Digest& sample();
  // Throws FileError if it has been modified or truncated since it was opened, and from then on.
  void require_unchanged();

  static constexpr int64_t kBlockBytes = 4096;

 private:
  struct Descriptor {
    explicit Descriptor(int opened) : number(opened) {}
    ~Descriptor();
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;

    int number;
  };

  FileStatus status() const;
  Digest read_sample() const;

  std::filesystem::path path_;
  int64_t sample_blocks_;
  Descriptor descriptor_;
  FileStatus status_;
  std::string identity_;
  std::shared_ptr<const MappedFile> mapping_;
  FaultGuard guard_;
  std::shared_ptr<const TensorFile> file_;
  std::optional<Digest> sample_;
  bool changed_ = false;
};

}  // namespace farspan
