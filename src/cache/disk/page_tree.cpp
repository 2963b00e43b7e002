#include "cache/disk/page_tree.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace farspan {

PageTree::PageTree(const Folder& folder) : keeps_(Keep::read_all(folder)) {
  for (const Folder::Entry& entry : folder.list()) {
    StoredFile& file = files_.emplace_back(StoredFile{entry, {}});
    try {
      file.header = EntryHeader::read(folder.path_of(entry.name));
    } catch (const std::system_error& error) {
      if (!is_file_damage(error.code()) && error.code() != std::errc::permission_denied) throw;
    }
    if (file.header) add(file);
  }
  for (auto& [digest, page] : pages_) in_order_.push_back(&page);
  std::ranges::stable_sort(in_order_, {}, &Page::position);
  for (size_t index = 0; index < in_order_.size(); ++index) {
    Page& page = *in_order_[index];
    page.index = index;
    const auto parent = pages_.find(page.parent_digest);
    if (parent != pages_.end() && parent->second.position < page.position) {
      page.parent = &parent->second;
      page.parent->children.push_back(&page);
    }
    const Digest start{static_cast<uint64_t>(page.position), 0};
    page.content = (page.parent != nullptr ? page.parent->content : start).then(page.tokens);
  }
}

void PageTree::add(StoredFile& file) {
  const EntryHeader& header = *file.header;
  Digest digest = header.parent;
  for (int64_t index = 0; index < header.pages(); ++index) {
    const Digest parent = std::exchange(digest, digest.then(header.tokens_of(index)));
    Page& page = pages_[digest];
    page.digest = digest;
    page.header = &header;
    page.tokens = header.tokens_of(index);
    page.parent_digest = parent;
    page.position = header.position + index * kDiskPageTokens;
    page.in_run |= file.entry.name.kind == EntryKind::run;
    page.bytes += file.entry.bytes / header.pages() + (index == 0 ? file.entry.bytes % header.pages() : 0);
    page.used = std::max(page.used, file.entry.used);
    file.pages.push_back(&page);
  }
}

const PageTree::Page* PageTree::find(const Digest& digest) const {
  const auto found = pages_.find(digest);
  return found != pages_.end() ? &found->second : nullptr;
}

}  // namespace farspan
