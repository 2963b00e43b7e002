#include "checkpoint/file_identity.h"

#include <cerrno>
#include <optional>
#include <system_error>

#include "core/error.h"
#include "platform/file_status.h"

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

// The hub makes its link when the download is complete. `cp -p` onto it leaves an earlier time, but one from
// before the file's birth, and the change shows as later than the link.
bool was_rewritten(const FileStatus& blob, const fs::path& link_path) {
  const std::optional<FileStatus> link = FileStatus::of_link(link_path);
  if (!link) return true;
  const bool backdated =
      blob.born && blob.modified < *blob.born && *blob.born < link->changed && link->changed < blob.changed;
  return backdated || link->modified < blob.modified;
}

}  // namespace

std::string file_identity(const fs::path& path, int descriptor) {
  const std::optional<FileStatus> file = FileStatus::of(descriptor);
  if (!file) refuse_file("{}: cannot be read: {}", path.string(), std::generic_category().message(errno));
  const std::string modified = text("{}.{}", file->modified.first, file->modified.second);
  if (const std::optional<HubBlob> blob = find_blob(path))
    return text("{} {} {}", file->bytes, blob->hash, was_rewritten(*file, blob->link) ? modified : "");
  return text("{} {} {} {}.{}", file->bytes, file->inode, modified, file->changed.first,
              file->changed.second);
}

}  // namespace farspan
