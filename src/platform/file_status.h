#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>

namespace farspan {

struct FileStatus {
  using Instant = std::pair<int64_t, int64_t>;  // seconds and nanoseconds

  // Both return nothing, and leave errno set, if the status cannot be read.
  static std::optional<FileStatus> of(int descriptor);
  static std::optional<FileStatus> of_link(const std::filesystem::path& path);

  uint64_t bytes = 0;
  uint64_t inode = 0;
  Instant modified;
  Instant changed;
  std::optional<Instant> born;  // Not every file system keeps this.
};

}  // namespace farspan
