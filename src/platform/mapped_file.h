#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace farspan {

// A file mapped read-only. Its pages take memory only once they are read.
class MappedFile {
 public:
  // Throws FileError unless `path` is a readable regular file and more than a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);
  // Maps a file that is already open. The caller closes it.
  MappedFile(const std::filesystem::path& path, int descriptor);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {data_, size_}; }
  // Gives back the memory around a range, which stays readable. Ignores a range outside this file.
  void release(const void* start, size_t count) const;

 private:
  void map(const std::filesystem::path& path, int descriptor);

  char* data_ = nullptr;
  size_t size_ = 0;
};

// Returns a descriptor. Throws FileError unless `path` is a readable regular file.
int open_for_reading(const std::filesystem::path& path);

// Returns whether the path exists. It is true for a dangling link too, which should be reported and not
// passed over.
bool is_listed(const std::filesystem::path& path);

}  // namespace farspan
