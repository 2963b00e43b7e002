#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "cache/disk/file.h"
#include "core/function_ref.h"

namespace farspan {

// A file that takes its name only when it is whole, so that a fault leaves an older one as it was. Until then
// it has no name where the file system allows that, and a killed process leaves nothing. Throws FileError.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(const void* data, int64_t bytes, int64_t offset) const;
  void read(void* data, int64_t bytes, int64_t offset) const;
  // Gives the room of the bytes before `end` back to the disk.
  void discard_before(int64_t end) const;
  void commit();

 private:
  void attempt(FunctionRef<void()> action) const;

  std::string name_;  // as the user gave it
  std::filesystem::path path_;
  std::filesystem::path draft_;
  File file_;
  bool has_draft_ = false;
};

}  // namespace farspan
