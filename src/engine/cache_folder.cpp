#include "farspan/cache_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>
#include <system_error>

#include "cache/disk/entry.h"
#include "cache/disk/folder.h"
#include "core/error.h"
#include "plan/disk_options.h"

namespace farspan {
namespace {

const std::filesystem::path& existing_folder(const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) {
    refuse_file("{}: expected a cache's folder: {}", path.string(), error ? error.message() : "it is a file");
  }
  return path;
}

std::vector<Folder::Entry> entries_of(const Folder& folder) {
  try {
    return folder.list();
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be read: {}", folder.path().string(), error.code().message());
  }
}

std::optional<EntryHeader> header_at(const std::filesystem::path& path) {
  try {
    return EntryHeader::read(File(path, O_RDONLY));
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

}  // namespace

std::vector<CachedModel> list_cache(const std::filesystem::path& kv_dir) {
  const Folder folder(existing_folder(kv_dir));
  std::map<std::string, CachedModel> by_key;
  std::map<Digest, std::pair<CachedModel*, CachedPrefix>> ends;
  std::set<Digest> continued;
  for (const Folder::Entry& entry : entries_of(folder)) {
    const std::optional<EntryHeader> header = header_at(folder.path_of(entry.name));
    const std::string key = header ? header->key.hex() : "";
    CachedModel& model = by_key[key];
    model.key = key;
    ++model.files;
    model.bytes += entry.bytes;
    if (header) model.label = header->label;
    if (header) model.outdated = is_outdated_label(header->label);
    if (!header || entry.name.kind != EntryKind::run) continue;

    model.tokens += std::ssize(header->tokens);
    continued.insert(header->parent);
    Digest last = header->parent;
    for (int64_t page = 0; page < header->pages(); ++page) last = last.then(header->tokens_of(page));
    ends[last] = {&model,
                  {header->position + std::ssize(header->tokens), static_cast<double>(entry.used) / 1e9}};
  }
  for (const auto& [digest, end] : ends) {
    if (!continued.contains(digest)) end.first->prefixes.push_back(end.second);
  }

  std::vector<CachedModel> models;
  for (auto& [key, model] : by_key) {
    std::ranges::sort(model.prefixes, std::greater(), &CachedPrefix::last_used);
    models.push_back(std::move(model));
  }
  std::ranges::sort(models, std::greater(), &CachedModel::bytes);
  return models;
}

ClearedCache clear_cache(const std::filesystem::path& kv_dir) {
  Folder folder(existing_folder(kv_dir));
  ClearedCache cleared;
  try {
    for (const Folder::Entry& entry : folder.clear()) {
      ++cleared.files;
      cleared.bytes += entry.bytes;
    }
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be cleared: {}", folder.path().string(), error.code().message());
  }
  cleared.files_kept = std::ssize(entries_of(folder));
  return cleared;
}

}  // namespace farspan
