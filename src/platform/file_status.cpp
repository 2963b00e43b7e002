#include "platform/file_status.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace farspan {
namespace {

std::optional<FileStatus> read_status(int descriptor, const char* path, int flags) {
  struct statx file {};
  if (statx(descriptor, path, flags, STATX_BASIC_STATS | STATX_BTIME, &file) != 0) return std::nullopt;
  const auto instant = [](const statx_timestamp& time) {
    return FileStatus::Instant(time.tv_sec, time.tv_nsec);
  };
  return FileStatus{
      file.stx_size, file.stx_ino, instant(file.stx_mtime), instant(file.stx_ctime),
      (file.stx_mask & STATX_BTIME) != 0 ? std::optional(instant(file.stx_btime)) : std::nullopt};
}

}  // namespace

std::optional<FileStatus> FileStatus::of(int descriptor) {
  return read_status(descriptor, "", AT_EMPTY_PATH);
}

std::optional<FileStatus> FileStatus::of_link(const std::filesystem::path& path) {
  return read_status(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW);
}

}  // namespace farspan
