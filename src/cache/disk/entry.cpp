#include "cache/disk/entry.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace farspan {
namespace {

constexpr std::array<char, 8> kMagic{'F', 'A', 'R', 'S', 'P', 'A', 'N', '\n'};

// A header starts with this. Its tokens follow, and then a checksum of both.
struct FixedPart {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t pages;
  Digest key;
  Digest parent;
  int64_t position;
  int64_t payload_bytes;
  std::array<char, 184> label;  // padded with zeros
};
static_assert(sizeof(FixedPart) == 248);

std::vector<iovec> parts_of(std::span<std::byte* const> records, int64_t bytes, std::span<uint64_t> sums) {
  std::vector<iovec> parts;
  parts.reserve(2 * records.size());
  for (size_t i = 0; i < records.size(); ++i) {
    parts.insert(parts.end(), {{records[i], static_cast<size_t>(bytes)}, {&sums[i], sizeof(uint64_t)}});
  }
  return parts;
}

uint64_t record_checksum(const Records& records, const std::byte* data, size_t index) {
  return checksum(data, records.bytes,
                  records.seed + records.offset + index * Records::stored_bytes(records.bytes));
}

}  // namespace

int64_t EntryHeader::bytes_for(int64_t pages) {
  return Records::stored_bytes(int64_t{sizeof(FixedPart)} +
                               pages * kDiskPageTokens * int64_t{sizeof(int32_t)});
}

std::string EntryHeader::encode() const {
  FixedPart fixed{
      kMagic, kCacheFormatVersion, static_cast<uint32_t>(pages()), key, parent, position, payload_bytes, {}};
  label.copy(fixed.label.data(), fixed.label.size());
  std::string bytes(reinterpret_cast<const char*>(&fixed), sizeof(fixed));
  bytes.append(reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int32_t));
  const uint64_t sum = checksum(bytes.data(), std::ssize(bytes), 0);
  return bytes.append(reinterpret_cast<const char*>(&sum), sizeof(sum));
}

uint64_t EntryHeader::seed() const {
  return checksum(encode().data(), bytes() - int64_t{sizeof(uint64_t)}, 0);
}

std::optional<EntryHeader> EntryHeader::read(const File& file) {
  const int64_t size = file.status().st_size;
  if (size < bytes_for(1)) return std::nullopt;
  std::string stored(std::min(size, bytes_for(kExtentPages)), '\0');
  file.read(stored.data(), stored.size(), 0);
  FixedPart fixed{};
  std::memcpy(&fixed, stored.data(), sizeof(fixed));
  if (fixed.pages < 1 || bytes_for(fixed.pages) > std::ssize(stored)) return std::nullopt;

  EntryHeader header{fixed.key,
                     fixed.parent,
                     fixed.position,
                     fixed.payload_bytes,
                     std::string(fixed.label.begin(), std::ranges::find(fixed.label, '\0')),
                     std::vector<int32_t>(fixed.pages * kDiskPageTokens)};
  std::memcpy(header.tokens.data(), &stored[sizeof(fixed)], header.tokens.size() * sizeof(int32_t));
  if (!stored.starts_with(header.encode()) || size - header.bytes() != header.payload_bytes)
    return std::nullopt;
  return header;
}

std::optional<EntryHeader> EntryHeader::read(const std::filesystem::path& path) {
  try {
    return read(File(path, O_RDONLY));
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw;
    return std::nullopt;
  }
}

void Records::write(const File& file, std::span<std::byte* const> sources) const {
  std::vector<uint64_t> sums(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) sums[i] = record_checksum(*this, sources[i], i);
  std::vector<iovec> parts = parts_of(sources, bytes, sums);
  file.write(parts, offset);
}

void Records::read_directly(const File& file, std::byte* target, int64_t count) const {
  const std::byte* record = file.read_directly(target, count * stored_bytes(bytes), offset);
  for (int64_t i = 0; i < count; ++i, record += stored_bytes(bytes)) {
    const uint64_t sum = record_checksum(*this, record, i);
    if (std::memcmp(&sum, record + bytes, sizeof(sum)) != 0) throw_errno(EBADMSG);
    std::memmove(target + i * bytes, record, bytes);
  }
}

void Records::read(const File& file, std::span<std::byte* const> targets) const {
  std::vector<uint64_t> sums(targets.size());
  std::vector<iovec> parts = parts_of(targets, bytes, sums);
  file.read(parts, offset);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (sums[i] != record_checksum(*this, targets[i], i)) throw_errno(EBADMSG);
  }
}

}  // namespace farspan
