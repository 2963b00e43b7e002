#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "core/function_ref.h"
#include "platform/file.h"

namespace farspan {

struct OutputPolicy {
  // Only the owner may read a file that holds a prompt.
  bool is_private = true;
  // Throws FileError if what lies at the path must not be replaced. It runs at the start and at the end.
  std::function<void(const std::filesystem::path&)> check_target{};
};

// A file that takes its name only when it is whole, so that a fault leaves an older one as it was. Until then
// it has no name where the file system allows that, and a killed process leaves nothing. Throws FileError.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path, OutputPolicy policy = {});
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  const File& file() const { return file_; }
  void write(const void* data, int64_t bytes, int64_t offset) const;
  void read(void* data, int64_t bytes, int64_t offset) const;
  // Gives the room of the bytes before `end` back to the disk.
  void discard_before(int64_t end) const;
  // If another's file has come to the path meanwhile, this one stays beside it, and the error names it.
  void commit();

 private:
  void attempt(FunctionRef<void()> action) const;

  std::string name_;  // the path as the user gave it
  OutputPolicy policy_;
  std::filesystem::path path_;
  std::filesystem::path draft_;
  File file_;
  bool has_draft_ = false;
};

// Whether there is no file at the path, or an empty one such as mktemp makes.
bool is_vacant(const std::filesystem::path& path);

}  // namespace farspan
