#include "cache/disk/side_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>
#include <system_error>

#include "core/finally.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

// The last digit is the version.
constexpr std::string_view kKeepMagic = "FSKEEP1\n";
constexpr std::string_view kNoteMagic = "FSNOTE1\n";
constexpr size_t kIdDigits = 32;

fs::path documents_of(const Folder& folder) { return folder.path() / "documents"; }
fs::path notes_of(const Folder& folder) { return folder.path() / "models"; }

fs::path path_of(const Keep& keep, const Folder& folder) {
  return documents_of(folder) / (keep.document + "." + keep.key.hex() + ".keep");
}

// Farspan's own files there begin with an id or a key. Any other is the user's.
std::vector<std::string> own_files(const fs::path& subfolder) {
  std::vector<std::string> names = names_in(subfolder);
  std::erase_if(names, [](const std::string& name) { return !is_document_id(name.substr(0, kIdDigits)); });
  std::ranges::sort(names);
  return names;
}

template <class T>
void put(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

template <class T>
void put_list(std::string& bytes, const T& values) {
  put(bytes, uint64_t{values.size()});
  bytes.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
}

template <class T>
bool take(std::string_view& bytes, T& value) {
  if (bytes.size() < sizeof(value)) return false;
  std::memcpy(&value, bytes.data(), sizeof(value));
  bytes.remove_prefix(sizeof(value));
  return true;
}

template <class T>
bool take_list(std::string_view& bytes, T& values) {
  uint64_t count = 0;
  if (!take(bytes, count) || count > bytes.size() / sizeof(values[0])) return false;
  values.resize(count);
  for (auto& value : values) take(bytes, value);
  return true;
}

// Returns what lies between the magic and the checksum, or "" if the file is not intact.
std::string read_body(const fs::path& path, std::string_view magic) {
  std::string bytes;
  try {
    bytes = File(path, O_RDONLY).read_rest();
  } catch (const std::system_error& error) {
    if (!is_file_damage(error.code())) throw;
  }
  uint64_t sum = 0;
  if (!bytes.starts_with(magic) || bytes.size() < magic.size() + sizeof(sum)) return "";
  std::memcpy(&sum, &bytes[bytes.size() - sizeof(sum)], sizeof(sum));
  bytes.resize(bytes.size() - sizeof(sum));
  return sum == checksum(bytes.data(), std::ssize(bytes), 0) ? bytes.substr(magic.size()) : "";
}

enum class Durability : uint8_t { cached, synced };

void replace_file(const fs::path& path, std::string bytes, Durability durability) {
  put(bytes, checksum(bytes.data(), std::ssize(bytes), 0));
  make_private_folder(path.parent_path());
  const fs::path part = path.string() + "." + Digest::random().hex() + ".part";
  const Finally discard([&] { unlink(part.c_str()); });
  {
    const File file(part, O_WRONLY | O_CREAT | O_EXCL);
    file.write(bytes.data(), bytes.size(), 0);
    if (durability == Durability::synced) file.sync();
  }
  fs::rename(part, path);
  if (durability == Durability::synced) File(path.parent_path() / ".", O_RDONLY | O_DIRECTORY).sync();
}

}  // namespace

bool is_document_id(const std::string& id) {
  return id.size() == kIdDigits && id.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::vector<Keep> Keep::read_all(const Folder& folder) {
  std::vector<Keep> keeps;
  for (const std::string& name : own_files(documents_of(folder))) {
    if (!name.ends_with(".keep")) continue;
    const std::string body = read_body(documents_of(folder) / name, kKeepMagic);
    std::string_view rest = body;
    Keep keep{name.substr(0, kIdDigits), {}};
    if (take(rest, keep.key) && take(rest, keep.page_bytes) && take(rest, keep.snapshot_bytes) &&
        take_list(rest, keep.pages))
      keeps.push_back(std::move(keep));
  }
  return keeps;
}

void Keep::write(const Folder& folder) const {
  std::string bytes(kKeepMagic);
  put(bytes, key);
  put(bytes, page_bytes);
  put(bytes, snapshot_bytes);
  put_list(bytes, pages);
  replace_file(path_of(*this, folder), std::move(bytes), Durability::synced);
}

void Keep::remove(const Folder& folder) const { fs::remove(path_of(*this, folder)); }

std::optional<EntryName> Keep::snapshot() const {
  if (snapshot_bytes == 0 || pages.empty()) return std::nullopt;
  return EntryName{pages.back(), EntryKind::snapshot};
}

// A run file may start at any page.
std::set<EntryName> kept_entries(std::span<const Keep> keeps) {
  std::set<EntryName> names;
  for (const Keep& keep : keeps) {
    for (const Digest& page : keep.pages) names.insert({page});
    if (const std::optional<EntryName> snapshot = keep.snapshot()) names.insert(*snapshot);
  }
  return names;
}

int64_t reserved_bytes(std::span<const Keep> keeps) {
  std::map<EntryName, int64_t> sizes;
  for (const Keep& keep : keeps) {
    for (const Digest& page : keep.pages) sizes[{page}] = keep.page_bytes;
    if (const std::optional<EntryName> snapshot = keep.snapshot()) sizes[*snapshot] = keep.snapshot_bytes;
  }
  int64_t bytes = 0;
  for (const auto& [name, size] : sizes) bytes += size;
  return bytes;
}

// The keep files go first, so that a crash leaves no entries that are kept for nobody.
int64_t remove_document_files(const Folder& folder, const std::optional<std::string>& id) {
  std::vector<std::string> names = own_files(documents_of(folder));
  std::erase_if(names, [&](const std::string& name) { return id && !name.starts_with(*id); });
  std::ranges::stable_sort(names, {}, [](const std::string& name) { return !name.ends_with(".keep"); });
  for (const std::string& name : names) fs::remove(documents_of(folder) / name);
  return std::ssize(names);
}

std::optional<ModelNote> ModelNote::read(const Folder& folder, const Digest& key) {
  const std::string body = read_body(notes_of(folder) / key.hex(), kNoteMagic);
  std::string_view rest = body;
  ModelNote note;
  if (take_list(rest, note.sections) && take_list(rest, note.model_path)) return note;
  return std::nullopt;
}

void ModelNote::remove_all(const Folder& folder) {
  for (const std::string& name : own_files(notes_of(folder))) fs::remove(notes_of(folder) / name);
  // These fail if a subfolder holds something.
  rmdir(notes_of(folder).c_str());
  rmdir(documents_of(folder).c_str());
}

void ModelNote::write(const Folder& folder, const Digest& key) const {
  std::string bytes(kNoteMagic);
  put_list(bytes, sections);
  put_list(bytes, model_path);
  replace_file(notes_of(folder) / key.hex(), std::move(bytes), Durability::cached);
}

}  // namespace farspan
