#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cache/disk/entry.h"
#include "cache/disk/folder.h"
#include "cache/disk/side_files.h"

namespace farspan {

// The pages that a folder holds under any key, each linked to the page before it, as their headers said when
// this was made.
class PageTree {
 public:
  struct Page {
    Digest digest;
    Digest content;  // the digest of the tokens up to here, which is the same under every key and salt
    const EntryHeader* header = nullptr;
    std::span<const int32_t> tokens{};
    Digest parent_digest{};
    int64_t position = 0;
    Page* parent = nullptr;  // This is null for a first page, and for one whose parent is gone.
    std::vector<Page*> children{};
    size_t index = 0;     // its place in `pages()`
    bool in_run = false;  // If not, only a snapshot or a spill file has its tokens.
    int64_t bytes = 0;    // its share of the files that hold it
    int64_t used = 0;
  };
  struct StoredFile {
    Folder::Entry entry;
    std::optional<EntryHeader> header;  // A file without one is unfinished, damaged or of another version.
    std::vector<Page*> pages{};
  };

  // Throws std::system_error.
  explicit PageTree(const Folder& folder);
  PageTree(const PageTree&) = delete;
  PageTree& operator=(const PageTree&) = delete;

  // Each page comes after its parent.
  const std::vector<Page*>& pages() const { return in_order_; }
  const std::deque<StoredFile>& files() const { return files_; }
  const std::vector<Keep>& keeps() const { return keeps_; }
  // Returns null if no file has that page.
  const Page* find(const Digest& digest) const;

 private:
  void add(StoredFile& file);

  std::vector<Keep> keeps_;
  std::deque<StoredFile> files_;
  std::map<Digest, Page> pages_;
  std::vector<Page*> in_order_;
};

}  // namespace farspan
