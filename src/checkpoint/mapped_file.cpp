#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "core/error.h"

namespace farspan {
namespace {

// Reading one byte may map this much around it.
constexpr size_t kFaultReach = size_t{2} << 20;

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path, const std::error_code& error) {
  refuse_file("{}: cannot be read: {}", path.string(), error.message());
}

// The hub's cache links to files that are named by the hash of their contents, and so are known on any disk.
std::string identity_of(const std::filesystem::path& path, int descriptor) {
  std::error_code ignored;
  const std::filesystem::path target = std::filesystem::canonical(path, ignored);
  const std::string name = target.filename();
  struct stat found {};
  fstat(descriptor, &found);
  if (target.parent_path().filename() == "blobs" && name.size() == 64 &&
      name.find_first_not_of("0123456789abcdef") == std::string::npos) {
    return text("{} {}", found.st_size, name);
  }
  return text("{} {} {}.{} {}.{}", found.st_size, found.st_ino, found.st_mtim.tv_sec, found.st_mtim.tv_nsec,
              found.st_ctim.tv_sec, found.st_ctim.tv_nsec);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  if (error == std::errc::no_such_file_or_directory) refuse_file("{}: the file is missing", path.string());
  if (error) refuse_unreadable(path, error);
  if (!regular) refuse_file("{}: not a regular file", path.string());

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse_unreadable(path, {errno, std::generic_category()});
  identity_ = identity_of(path, descriptor);
  const off_t size = lseek(descriptor, 0, SEEK_END);
  void* mapped = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  error.assign(errno, std::generic_category());
  close(descriptor);
  if (size < 0 || mapped == MAP_FAILED) refuse_unreadable(path, error);
  data_ = static_cast<char*>(mapped);
  size_ = size;

  if (bytes().starts_with("version https://git-lfs")) {
    munmap(data_, size_);
    refuse_file("{}: a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder",
                path.string());
  }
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
