#include "inspect/raw_ownership.h"

#include <fcntl.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "core/digest.h"
#include "core/error.h"
#include "inspect/raw_check.h"
#include "inspect/raw_folder.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

// The record is this heading, and then a line with the checksum and the name of each file.
constexpr const char* kRecord = ".farspan-checksums";
constexpr std::string_view kHeading = "farspan-checksums 1\n";
constexpr int64_t kChunkBytes = 1 << 20;

std::string record_line(const std::string& name, const File& file) {
  std::vector<std::byte> chunk(kChunkBytes);
  uint64_t sum = 0;
  for (int64_t at = 0, size = file.status().st_size; at < size; at += kChunkBytes) {
    const int64_t bytes = std::min(kChunkBytes, size - at);
    file.read(chunk.data(), bytes, at);
    sum = checksum(chunk.data(), bytes, sum);
  }
  return text("{:016x} {}\n", sum, name);
}

std::string record_line(const fs::path& path) {
  try {
    return record_line(path.filename(), File(fs::canonical(path), O_RDONLY));
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be read: {}", path.string(), error.code().message());
  }
}

// Returns the files of a raw folder that are not empty, with its stages first.
std::vector<fs::path> occupied_paths(const fs::path& folder) {
  std::vector<fs::path> paths{folder / "shape.txt", folder / "token_ids.bin"};
  for (const RawFile& file : raw_files({})) paths.push_back(folder / (file.name + ".bin"));
  std::ranges::reverse(paths);
  std::erase_if(paths, is_vacant);
  return paths;
}

// The first release kept no record. It wrote every file, the weights last, and its stages follow from each
// other. A port needs the weights before it can dump a stage.
bool is_unrecorded_output(const fs::path& folder) try {
  const RawFolder raw(folder, RawFolder::Need::stages_and_weights);
  if (raw.tokens().empty() || MappedFile(folder / "shape.txt").bytes() != raw.shape().lines()) return false;
  fs::file_time_type last_weight = fs::file_time_type::min();
  for (const RawFile& file : raw_files(raw.shape())) {
    if (!raw.tensor(file.name)) continue;
    const fs::file_time_type written = fs::last_write_time(folder / (file.name + ".bin"));
    // In a copy that was made in alphabetical order, x_input and x_normed come after the weights.
    if (file.role != RawFile::Role::stage) last_weight = std::max(last_weight, written);
    if (written > last_weight && !file.name.starts_with("x_")) return false;
  }
  return std::ranges::none_of(check_raw(folder, {}).findings, &Finding::is_fault);
} catch (const FileError&) {
  return false;
}

[[noreturn]] void refuse_foreign(const fs::path& path) {
  refuse_file("{}: will not be replaced, since it is not as Farspan wrote it; choose another folder",
              path.string());
}

}  // namespace

void require_replaceable_folder(const fs::path& folder) {
  if (std::error_code ignored; fs::exists(folder, ignored) && !fs::is_directory(folder, ignored))
    refuse_file("{}: cannot be made a folder: it is a file", folder.string());
  const fs::path record_path = folder / kRecord;
  const std::vector<fs::path> paths = occupied_paths(folder);
  if (is_vacant(record_path)) {
    if (!paths.empty() && !is_unrecorded_output(folder)) refuse_foreign(paths.front());
    return;
  }
  const MappedFile record(record_path);
  if (!record.bytes().starts_with(kHeading)) refuse_foreign(record_path);
  for (const fs::path& path : paths) {
    if (record.bytes().find(record_line(path)) == std::string_view::npos) refuse_foreign(path);
  }
}

void record_own_files(const fs::path& folder, const std::map<std::string, OutputFile>& files) {
  std::string lines(kHeading);
  for (const auto& [name, written] : files) lines += record_line(name, written.file());
  for (const fs::path& path : occupied_paths(folder)) lines += record_line(path);
  OutputFile record(folder / kRecord);
  record.write(lines.data(), std::ssize(lines), 0);
  record.commit();
}

}  // namespace farspan
