#include "checkpoint/file_identity.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <optional>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

struct HubBlob {
  fs::path link;
  std::string hash;
};

// The hub keeps blobs/HASH, or blobs/HA/HASH where models share a store.
bool is_blob(const fs::path& path) {
  const std::string name = path.filename();
  fs::path folder = path.parent_path();
  if (folder.filename() == name.substr(0, 2)) folder = folder.parent_path();
  return folder.filename() == "blobs" && name.size() == 64 &&
         name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// The first blob along a chain of links, which has the same name with a shared store and without. The file
// has been opened, so the chain has an end.
std::optional<HubBlob> find_blob(fs::path link) {
  while (true) {
    std::error_code error;
    const fs::path target = link.parent_path() / fs::read_symlink(link, error);
    if (error) return std::nullopt;
    if (is_blob(target)) return HubBlob{link, target.filename()};
    link = target;
  }
}

std::pair<int64_t, int64_t> instant(const statx_timestamp& time) { return {time.tv_sec, time.tv_nsec}; }

// The hub makes its link when the download is complete. `cp -p` onto it leaves an earlier time, but one from
// before the file's birth, and the change shows as later than the link.
bool was_rewritten(const struct statx& blob, const fs::path& link_path) {
  struct statx link {};
  if (statx(AT_FDCWD, link_path.c_str(), AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &link) != 0) return true;
  const bool backdated =
      (blob.stx_mask & STATX_BTIME) != 0 && instant(blob.stx_mtime) < instant(blob.stx_btime) &&
      instant(blob.stx_btime) < instant(link.stx_ctime) && instant(link.stx_ctime) < instant(blob.stx_ctime);
  return backdated || instant(link.stx_mtime) < instant(blob.stx_mtime);
}

}  // namespace

std::string file_identity(const fs::path& path, int descriptor) {
  struct statx file {};
  if (statx(descriptor, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &file) != 0)
    refuse_file("{}: cannot be read: {}", path.string(), std::generic_category().message(errno));
  const std::string modified = text("{}.{}", file.stx_mtime.tv_sec, file.stx_mtime.tv_nsec);
  if (const std::optional<HubBlob> blob = find_blob(path))
    return text("{} {} {}", file.stx_size, blob->hash, was_rewritten(file, blob->link) ? modified : "");
  return text("{} {} {} {}.{}", file.stx_size, file.stx_ino, modified, file.stx_ctime.tv_sec,
              file.stx_ctime.tv_nsec);
}

}  // namespace farspan
