#include "cache/disk/outdated.h"

#include <fcntl.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace farspan {

OutdatedEntries::OutdatedEntries(DiskTier& disk) : disk_(disk) {
  try {
    read_entries();
  } catch (const std::system_error& error) {
    refuse_file("{}: cannot be read: {}", disk.folder().path().string(), error.code().message());
  }
  const std::vector<Page*> reachable = link_pages();
  plan_entries(reachable);
  std::ranges::copy_if(reachable, std::back_inserter(ends_),
                       [](const Page* page) { return page->children.empty(); });
  std::ranges::stable_sort(ends_, {}, &Page::used);
  state_.total_tokens = std::ssize(reachable) * kDiskPageTokens;
}

void OutdatedEntries::read_entries() {
  for (const Folder::Entry& entry : disk_.folder().list()) {
    if (entry.name.kind == EntryKind::spill) continue;
    const std::optional<EntryHeader> header = EntryHeader::read(disk_.folder().path_of(entry.name));
    if (!header || header->key != disk_.outdated_key()) continue;
    if (header->parent.then(header->tokens_of(0)) != entry.name.digest) continue;
    pages_[entry.name.digest].files.push_back(entry);
    Digest digest = header->parent;
    for (int64_t index = 0; index < header->pages(); ++index) {
      const std::span<const int32_t> tokens = header->tokens_of(index);
      const Digest parent = std::exchange(digest, digest.then(tokens));
      Page& page = pages_[digest];
      page.tokens.assign(tokens.begin(), tokens.end());
      page.parent_digest = parent;
      page.used = std::max(page.used, entry.used - index);
      page.has_snapshot |= entry.name.kind == EntryKind::snapshot;
    }
  }
}

// Returns the pages that a first page leads to, each after its parent.
std::vector<OutdatedEntries::Page*> OutdatedEntries::link_pages() {
  std::vector<Page*> reachable;
  for (auto& [digest, page] : pages_) {
    if (page.parent_digest == disk_.outdated_key()) reachable.push_back(&page);
    if (const auto parent = pages_.find(page.parent_digest); parent != pages_.end()) {
      page.parent = &parent->second;
      page.parent->children.push_back(&page);
      ++page.parent->open_children;
    }
  }
  for (size_t i = 0; i < reachable.size(); ++i) {
    const std::vector<Page*>& children = reachable[i]->children;
    reachable.insert(reachable.end(), children.begin(), children.end());
  }
  // A prefix is evicted from its end.
  for (auto next = reachable.rbegin(); next != reachable.rend(); ++next) {
    if (Page* parent = (*next)->parent) parent->used = std::max(parent->used, (*next)->used + 1);
  }
  return reachable;
}

void OutdatedEntries::plan_entries(std::span<Page* const> reachable) {
  std::map<const Page*, Digest> digests{{nullptr, disk_.key()}};
  std::map<EntryName, int64_t> last_uses;
  for (const Page* page : reachable) {
    const Digest digest = digests[page] = digests.at(page->parent).then(page->tokens);
    last_uses[{digest, EntryKind::run}] = page->used;
    if (page->has_snapshot) last_uses[{digest, EntryKind::snapshot}] = page->used;
  }
  disk_.plan_refresh(std::move(last_uses));
}

void OutdatedEntries::advance() {
  state_.tokens.clear();
  state_.start = 0;
  if (!ends_.empty() && ends_.back()->handed_out) ends_.pop_back();
  if (ends_.empty()) return;
  std::vector<Page*> path;
  for (Page* page = ends_.back(); page != nullptr; page = page->parent) path.push_back(page);
  for (auto next = path.rbegin(); next != path.rend(); ++next) {
    Page& page = **next;
    state_.tokens.insert(state_.tokens.end(), page.tokens.begin(), page.tokens.end());
    if (std::exchange(page.handed_out, true)) {
      state_.start += kDiskPageTokens;
    } else if (page.has_snapshot) {
      break;
    }
  }
}

// The path is shorter than the tokens if they come from another rank, which holds more of them.
std::vector<OutdatedEntries::Page*> OutdatedEntries::path_of(std::span<const int32_t> tokens) {
  std::vector<Page*> path;
  for (Digest digest = disk_.outdated_key(); !tokens.empty(); tokens = tokens.subspan(kDiskPageTokens)) {
    digest = digest.then(tokens.first(kDiskPageTokens));
    const auto found = pages_.find(digest);
    if (found == pages_.end()) break;
    path.push_back(&found->second);
  }
  return path;
}

bool OutdatedEntries::secure(std::span<const int32_t> tokens) {
  const std::vector<Page*> path = path_of(tokens);
  std::map<EntryName, int64_t> written;  // the entries written, each with the time of its last use
  PageContents contents;
  DiskPage copy;
  for (size_t index = 0; index * kDiskPageTokens < tokens.size(); ++index) {
    contents = disk_.contents_after(index > 0 ? &contents : nullptr,
                                    tokens.subspan(index * kDiskPageTokens, kDiskPageTokens), true);
    copy = disk_.find(copy, contents);
    if (!copy.run) return false;
    const Page* page = index < path.size() ? path[index] : nullptr;
    if (page != nullptr && page->replaced) continue;
    written.try_emplace(copy.run->name, page != nullptr ? page->used : 0);
    if (page != nullptr && page->has_snapshot) written[{contents.digest, EntryKind::snapshot}] = page->used;
  }
  try {
    for (const auto& [name, used] : written) {
      if (!EntryHeader::read(disk_.folder().path_of(name))) return false;
      disk_.folder().persist(name, used);
    }
    File(disk_.folder().path() / ".", O_RDONLY | O_DIRECTORY).sync();
  } catch (const std::system_error& error) {
    refuse_file("{}: the new entries cannot be synced: {}", disk_.folder().path().string(),
                error.code().message());
  }
  return true;
}

void OutdatedEntries::retire(std::span<const int32_t> tokens) {
  const std::vector<Page*> path = path_of(tokens);
  if (path.empty() || path.back()->replaced) return;
  for (Page* page : path) state_.replaced_tokens += std::exchange(page->replaced, true) ? 0 : kDiskPageTokens;
  for (Page* page = path.back(); page != nullptr && page->open_children == 0; page = page->parent) {
    for (const Folder::Entry& file : page->files) {
      // An engine of that release may be reading it. The pages before it then stay too.
      if (!disk_.folder().remove_unless_pinned(file.name)) return;
      ++state_.files_removed;
      state_.bytes_removed += file.bytes;
    }
    if (page->parent != nullptr) --page->parent->open_children;
  }
}

}  // namespace farspan
