#include "platform/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <system_error>
#include <thread>

#include "core/integers.h"
#include "platform/descriptors.h"

namespace farspan {
namespace {

template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// The kernel may lack memory for a moment, so such a call is tried again after 1, 2, 4 and 8 ms.
template <class Call>
auto checked(const Call& call) {
  for (std::chrono::milliseconds pause{1};; pause *= 2) {
    const auto result = uninterrupted(call);
    if (result >= 0) return result;
    if ((errno != ENOMEM && errno != ENOBUFS && errno != EAGAIN) || pause.count() > 8) throw_errno(errno);
    std::this_thread::sleep_for(pause);
  }
}

template <class Call>
void transfer(const Call& call, int descriptor, std::span<iovec> parts, int64_t offset) {
  while (!parts.empty()) {
    const auto count = static_cast<int>(std::min<size_t>(parts.size(), IOV_MAX));
    auto done = static_cast<size_t>(checked([&] { return call(descriptor, parts.data(), count, offset); }));
    if (done == 0) throw_errno(ENODATA);
    offset += static_cast<int64_t>(done);
    for (; !parts.empty() && done >= parts[0].iov_len; parts = parts.subspan(1)) done -= parts[0].iov_len;
    if (done > 0) parts[0] = {static_cast<char*>(parts[0].iov_base) + done, parts[0].iov_len - done};
  }
}

struct flock byte_lock(int64_t offset, File::Lock kind) {
  struct flock range {};
  range.l_type = std::array<int16_t, 3>{F_UNLCK, F_RDLCK, F_WRLCK}[static_cast<size_t>(kind)];
  range.l_start = offset;
  range.l_len = 1;
  return range;
}

}  // namespace

void throw_errno(int code) { throw std::system_error(code, std::generic_category()); }

bool is_file_damage(std::error_code cause) {
  return std::ranges::count(std::array{EBADMSG, ENODATA, ENOENT, EIO, EUCLEAN}, cause.value()) > 0;
}

int64_t modification_time(const struct stat& file) {
  return file.st_mtim.tv_sec * kNanosecondsPerSecond + file.st_mtim.tv_nsec;
}

bool set_modification_time(const std::filesystem::path& path, int64_t time) {
  const std::array<timespec, 2> times{
      {{0, UTIME_OMIT}, {time / kNanosecondsPerSecond, time % kNanosecondsPerSecond}}};
  return utimensat(AT_FDCWD, path.c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

// O_NONBLOCK changes nothing for a regular file, and keeps a pipe of that name from hanging us.
File::File(const std::filesystem::path& path, int flags, mode_t mode)
    : descriptor_(checked([&] {
        return DescriptorReserve::open(
            [&] { return open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, mode); });
      })) {}

File::~File() {
  if (descriptor_ >= 0) DescriptorReserve::close(descriptor_);
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

struct stat File::status() const {
  struct stat found {};
  checked([&] { return fstat(descriptor_, &found); });
  return found;
}

void File::resize(int64_t bytes) const {
  checked([&] { return ftruncate(descriptor_, bytes); });
}

void File::sync() const {
  // Some file systems have nothing to sync, and say so with EINVAL.
  checked([&] { return fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
}

void File::advise_random_reads() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM); }

std::string File::read_rest() const {
  std::string contents;
  std::array<char, kBlockBytes> block{};
  while (const auto bytes = checked([&] { return ::read(descriptor_, block.data(), block.size()); }))
    contents.append(block.data(), bytes);
  return contents;
}

// A std::filesystem iterator would need a descriptor of its own, which the reserve does not cover.
std::vector<std::string> File::names() const {
  std::vector<std::string> names;
  std::vector<dirent64> block(128);
  while (const auto bytes =
             checked([&] { return getdents64(descriptor_, block.data(), std::span(block).size_bytes()); })) {
    for (int64_t offset = 0; offset < bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(reinterpret_cast<char*>(block.data()) + offset);
      names.emplace_back(entry->d_name);
      offset += entry->d_reclen;
    }
  }
  return names;
}

void File::read(std::span<iovec> parts, int64_t offset) const {
  transfer(preadv, descriptor_, parts, offset);
}

void File::write(std::span<iovec> parts, int64_t offset) const {
  transfer(pwritev, descriptor_, parts, offset);
}

void File::read(void* data, size_t bytes, int64_t offset) const {
  iovec part{data, bytes};
  read({&part, 1}, offset);
}

void File::write(const void* data, size_t bytes, int64_t offset) const {
  iovec part{const_cast<void*>(data), bytes};
  write({&part, 1}, offset);
}

std::byte* File::read_directly(std::byte* memory, int64_t bytes, int64_t offset) const {
  fcntl(descriptor_, F_SETFL, O_DIRECT);
  std::byte* blocks = memory + -reinterpret_cast<uintptr_t>(memory) % kBlockBytes;
  const int64_t skipped = offset % kBlockBytes;
  for (int64_t done = 0; done < skipped + bytes;) {
    const iovec rest{blocks + done, static_cast<size_t>(round_up(skipped + bytes, kBlockBytes) - done)};
    const int64_t more = checked([&] {
      const auto read_on = [&] { return preadv(descriptor_, &rest, 1, offset - skipped + done); };
      const auto result = read_on();
      // A file system may accept O_DIRECT and then refuse the read, for its alignment or for no stated
      // reason.
      return result < 0 && errno == EINVAL && fcntl(descriptor_, F_SETFL, 0) == 0 ? read_on() : result;
    });
    if (more == 0) throw_errno(ENODATA);
    done += more;
  }
  return blocks + skipped;
}

void File::lock(int64_t offset, Lock kind) const {
  struct flock range = byte_lock(offset, kind);
  checked([&] { return fcntl(descriptor_, F_OFD_SETLKW, &range); });
}

bool File::try_lock(int64_t offset, Lock kind) const {
  struct flock range = byte_lock(offset, kind);
  if (uninterrupted([&] { return fcntl(descriptor_, F_OFD_SETLK, &range); }) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) throw_errno(errno);
  return false;
}

}  // namespace farspan
