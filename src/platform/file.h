#pragma once

#include <sys/stat.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace farspan {

// An open file. Every fault is a std::system_error.
class File {
 public:
  File() = default;
  // Opens the file with the flags of open(2). It follows no link.
  File(const std::filesystem::path& path, int flags, mode_t mode = S_IRUSR | S_IWUSR);
  ~File();
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept;

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  struct stat status() const;
  void resize(int64_t bytes) const;
  // Returns when the disk has the file.
  void sync() const;
  // Tells the kernel not to read ahead.
  void advise_random_reads() const;
  // Reads from its position to its end, for a file whose size is not known beforehand.
  std::string read_rest() const;
  // Lists the names in a folder, with "." and "..".
  std::vector<std::string> names() const;

  // These transfer all the bytes or throw, also at the end of the file. They change `parts`.
  void read(std::span<iovec> parts, int64_t offset) const;
  void write(std::span<iovec> parts, int64_t offset) const;
  void read(void* data, size_t bytes, int64_t offset) const;
  void write(const void* data, size_t bytes, int64_t offset) const;

  // Reads whole blocks past the file cache, where the file system can, into the first ones of `memory`.
  // Returns where the bytes lie in that, which needs room for three blocks more. The file is then good for
  // nothing else.
  static constexpr int64_t kBlockBytes = 4096;
  std::byte* read_directly(std::byte* memory, int64_t bytes, int64_t offset) const;

  // These take locks on one byte, which belong to this open file and end with it or with the process.
  enum class Lock : uint8_t { none, shared, exclusive };
  void lock(int64_t offset, Lock kind) const;
  bool try_lock(int64_t offset, Lock kind) const;

 private:
  int descriptor_ = -1;
};

[[noreturn]] void throw_errno(int code);
// Whether a fault of a read shows that the file is damaged or gone. Any other says nothing about its
// contents.
bool is_file_damage(std::error_code cause);

// File times are in nanoseconds since 1970.
constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;
int64_t modification_time(const struct stat& file);
// It follows no link, and returns whether it succeeded.
bool set_modification_time(const std::filesystem::path& path, int64_t time);

}  // namespace farspan
