#include "farspan/cache_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>
#include <system_error>

#include "cache/disk/entry.h"
#include "cache/disk/folder.h"
#include "cache/disk/removal.h"
#include "core/error.h"
#include "engine/cache_documents.h"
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

ClearedCache carry_out(Removal& removal) {
  const Removal::Result result = removal.carry_out();
  return {result.files, result.bytes, result.files_in_use};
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

std::vector<CachedDocument> list_documents(const std::filesystem::path& kv_dir) {
  const Folder folder(existing_folder(kv_dir));
  try {
    return documents_in(folder);
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be read: {}", folder.path().string(), error.code().message());
  }
}

ClearedCache clear_cache(const std::filesystem::path& kv_dir, KeptDocuments kept) {
  Folder folder(existing_folder(kv_dir), Folder::Mode::refresh);
  try {
    if (kept == KeptDocuments::go) remove_document_files(folder, std::nullopt);
    if (!Keep::read_all(folder).empty()) {
      folder.open(std::nullopt);
      Removal removal(folder, "");
      removal.choose_all();
      return carry_out(removal);
    }
    ClearedCache cleared;
    for (const Folder::Entry& entry : folder.clear()) {
      ++cleared.files;
      cleared.bytes += entry.bytes;
    }
    cleared.files_kept = std::ssize(entries_of(folder));
    return cleared;
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be cleared: {}", folder.path().string(), error.code().message());
  }
}

ClearedCache remove_document(const std::filesystem::path& kv_dir, const std::string& id,
                             std::span<const std::vector<Token>> texts) {
  const bool is_kept = is_document_id(id);
  require(is_kept || id.size() == kUnnamedIdDigits, "expected the id of a document, got '{}'", id);
  Folder folder(existing_folder(kv_dir), Folder::Mode::refresh);
  try {
    folder.open(std::nullopt);
    Removal removal(folder, id);
    if (!is_kept) require(removal.choose_by_id(id), "{} has no document with the id {}", kv_dir.string(), id);
    if (texts.empty()) removal.choose_questions();
    removal.choose_by_content(texts);
    const ClearedCache removed = carry_out(removal);
    if (is_kept && removed.files_kept == 0) remove_document_files(folder, id);
    return removed;
  } catch (const std::system_error& error) {
    refuse_file("{}: the document cannot be removed: {}", folder.path().string(), error.code().message());
  }
}

}  // namespace farspan
