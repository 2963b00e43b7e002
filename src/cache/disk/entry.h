#pragma once

// The format of the files in a cache folder. docs/tiers.md describes it.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/digest.h"
#include "platform/file.h"

namespace farspan {

constexpr uint32_t kCacheFormatVersion = 1;
constexpr int64_t kDiskPageTokens = 128;
// An extent is an aligned group of so many pages. A run file never crosses the end of one.
constexpr int64_t kExtentPages = 8;

// Filling the kernel's file cache costs the processor more than all the rest of a read, so large reads bypass
// it.
constexpr int64_t kMinDirectRead = int64_t{256} << 10;
constexpr int64_t kReadSlack = 4 * File::kBlockBytes;

struct EntryHeader {
  // Returns nothing if the header is damaged, unfinished or of another version, or if the file is not as long
  // as it says.
  static std::optional<EntryHeader> read(const File& file);
  // This also returns nothing if there is no such file.
  static std::optional<EntryHeader> read(const std::filesystem::path& path);
  std::string encode() const;

  int64_t pages() const { return std::ssize(tokens) / kDiskPageTokens; }
  std::span<const int32_t> tokens_of(int64_t page) const {
    return std::span(tokens).subspan(page * kDiskPageTokens, kDiskPageTokens);
  }
  static int64_t bytes_for(int64_t pages);
  int64_t bytes() const { return bytes_for(pages()); }
  // Returns the seed of the records' checksums, which ties them to this header.
  uint64_t seed() const;

  Digest key;     // the digest of all that the values depend on but the tokens
  Digest parent;  // the digest of the tokens before these
  int64_t position = 0;
  int64_t payload_bytes = 0;
  std::string label;  // This is for people to read. A long one is cut.
  std::vector<int32_t> tokens;
};

// Consecutive records of one size, each followed by its checksum.
struct Records {
  static constexpr int64_t stored_bytes(int64_t bytes) { return bytes + int64_t{sizeof(uint64_t)}; }

  void write(const File& file, std::span<std::byte* const> sources) const;
  // A wrong checksum is a std::system_error too.
  void read(const File& file, std::span<std::byte* const> targets) const;
  // Reads `count` records to one buffer, bypassing the file cache. It may write up to kReadSlack bytes beyond
  // them.
  void read_directly(const File& file, std::byte* target, int64_t count) const;

  uint64_t seed = 0;
  int64_t offset = 0;
  int64_t bytes = 0;  // the size of each record, without its checksum
};

}  // namespace farspan
