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
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {data_, size_}; }
  // Changes when the contents do, and is known without reading them.
  const std::string& identity() const { return identity_; }
  // Gives back the memory around a range, which stays readable. Ignores a range outside this file.
  void release(const void* start, size_t count) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  std::string identity_;
};

// True for a dangling link too, which should be reported and not passed over.
bool is_listed(const std::filesystem::path& path);

}  // namespace farspan
