#include "platform/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "core/error.h"
#include "core/finally.h"

namespace farspan {
namespace {

// Reading one byte may map this much around it.
constexpr size_t kFaultReach = size_t{2} << 20;

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path, const std::error_code& error) {
  refuse_file("{}: cannot be read: {}", path.string(), error.message());
}

}  // namespace

int open_for_reading(const std::filesystem::path& path) {
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  if (error == std::errc::no_such_file_or_directory) refuse_file("{}: the file is missing", path.string());
  if (error) refuse_unreadable(path, error);
  if (!regular) refuse_file("{}: not a regular file", path.string());

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse_unreadable(path, {errno, std::generic_category()});
  return descriptor;
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const int descriptor = open_for_reading(path);
  const Finally close_it([&] { close(descriptor); });
  map(path, descriptor);
}

MappedFile::MappedFile(const std::filesystem::path& path, int descriptor) { map(path, descriptor); }

void MappedFile::map(const std::filesystem::path& path, int descriptor) {
  // No byte of the mapping is read here, since no guard is on it yet.
  constexpr std::string_view kPointer = "version https://git-lfs";
  std::string start(kPointer.size(), '\0');
  if (pread(descriptor, start.data(), start.size(), 0) > 0 && start == kPointer) {
    refuse_file("{}: a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder",
                path.string());
  }
  const off_t size = lseek(descriptor, 0, SEEK_END);
  void* mapped = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  if (size < 0 || mapped == MAP_FAILED) refuse_unreadable(path, {errno, std::generic_category()});
  data_ = static_cast<char*>(mapped);
  size_ = size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release(const void* start, size_t count) const {
  const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(data_);
  if (offset >= size_) return;
  const size_t begin = offset / kFaultReach * kFaultReach;
  const size_t end = std::min(size_, (offset + count + kFaultReach - 1) / kFaultReach * kFaultReach);
  madvise(data_ + begin, end - begin, MADV_DONTNEED);
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() != std::filesystem::file_type::not_found;
}

}  // namespace farspan
