#include "platform/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/digest.h"
#include "core/error.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kAsUmaskAllows = 0666;
constexpr mode_t kOwnerOnly = 0600;
constexpr int kMaxLinks = 40;  // symbolic links followed in a row, which is Linux's limit too

}  // namespace

OutputFile::OutputFile(const fs::path& path, OutputPolicy policy)
    : name_(path.string()), policy_(std::move(policy)) {
  attempt([&] {
    if (!path.has_filename() || (fs::exists(path) && !fs::is_regular_file(path)))
      refuse_file("{}: cannot be written: it is not a regular file", name_);
    if (policy_.check_target) policy_.check_target(path);
    path_ = fs::weakly_canonical(fs::absolute(path));
    // A link to a file that is yet to be made is written through, like any other.
    for (int links = 0; fs::is_symlink(path_); ++links) {
      if (links == kMaxLinks) throw_errno(ELOOP);
      path_ = fs::weakly_canonical(path_.parent_path() / fs::read_symlink(path_));
    }
    const mode_t mode = policy_.is_private ? kOwnerOnly : kAsUmaskAllows;
    draft_ = path_.parent_path() / text(".farspan-{}", Digest::random().hex());
    try {
      file_ = File(path_.parent_path(), O_RDWR | O_TMPFILE, mode);
    } catch (const std::system_error&) {
      file_ = File(draft_, O_RDWR | O_CREAT | O_EXCL, mode);
      has_draft_ = true;
    }
  });
}

OutputFile::~OutputFile() {
  if (has_draft_) unlink(draft_.c_str());
}

void OutputFile::write(const void* data, int64_t bytes, int64_t offset) const {
  if (bytes > 0) attempt([&] { file_.write(data, bytes, offset); });
}

void OutputFile::read(void* data, int64_t bytes, int64_t offset) const {
  attempt([&] { file_.read(data, bytes, offset); });
}

void OutputFile::discard_before(int64_t end) const {
  fallocate(file_.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, end);
}

void OutputFile::commit() {
  attempt([&] {
    const std::string link = text("/proc/self/fd/{}", file_.descriptor());
    if (!has_draft_ && linkat(AT_FDCWD, link.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0)
      throw_errno(errno);
    has_draft_ = true;
    try {
      if (policy_.check_target) policy_.check_target(path_);
    } catch (const FileError& error) {
      has_draft_ = false;
      refuse_file("{}. The new file is {}", error.what(), draft_.string());
    }
    fs::rename(draft_, path_);
    has_draft_ = false;
  });
}

void OutputFile::attempt(FunctionRef<void()> action) const {
  try {
    action();
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be written: {}", name_, error.code().message());
  }
}

bool is_vacant(const fs::path& path) {
  std::error_code ignored;  // a path that cannot be examined cannot be written either
  return !fs::exists(path, ignored) || fs::file_size(path, ignored) == 0;
}

}  // namespace farspan
