#include "inspect/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/digest.h"
#include "core/error.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kAsUmaskAllows = 0666;

}  // namespace

OutputFile::OutputFile(const fs::path& path) : name_(path.string()) {
  attempt([&] {
    path_ = fs::weakly_canonical(fs::absolute(path));
    if (!path_.has_filename() || (fs::exists(path_) && !fs::is_regular_file(path_)))
      refuse_file("{}: cannot be written: it is not a regular file", name_);
    draft_ = path_.parent_path() / text(".farspan-{}", Digest::random().hex());
    try {
      file_ = File(path_.parent_path(), O_RDWR | O_TMPFILE, kAsUmaskAllows);
    } catch (const std::system_error&) {
      file_ = File(draft_, O_RDWR | O_CREAT | O_EXCL, kAsUmaskAllows);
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

}  // namespace farspan
