#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache/disk/page_tree.h"

namespace farspan {

// Chooses pages of a folder, and removes them. The pages that a document keeps are never chosen, unless it is
// the one that is being removed. Faults are std::system_error.
class Removal {
 public:
  struct Result {
    int64_t files = 0;  // Those that were only cut short count too.
    int64_t bytes = 0;
    int64_t files_in_use = 0;
  };

  // The folder is open, and outlives this. `document` is the id of one whose pages are no longer kept, or "".
  Removal(Folder& folder, const std::string& document);

  // Chooses every page that holds a stretch of one of these texts, wherever in a prompt, and all that
  // follows.
  void choose_by_content(std::span<const std::vector<int32_t>> texts);
  // Chooses the pages whose `content` begins with these digits, and all that follows. Returns whether there
  // are any.
  bool choose_by_id(const std::string& id);
  // Chooses all that follows the document's kept pages, for when its text is not known.
  void choose_questions();
  void choose_all();

  // Also removes the files that have no header, since they may hold anything. A file that is pinned stays,
  // and so do the pages before it, by which another try finds it.
  Result carry_out();

 private:
  using Page = PageTree::Page;
  enum class Mark : uint8_t {
    none,
    lead_in,  // It goes if nothing that stays continues it.
    chosen,   // It goes with all that follows.
  };

  void mark(const Page* page, Mark mark);
  std::vector<bool> doomed_pages() const;
  bool cut_short(const PageTree::StoredFile& file, int64_t pages, Result& result);

  Folder& folder_;
  PageTree tree_;
  std::set<EntryName> kept_;  // by the other documents
  std::set<EntryName> own_;
  std::vector<Mark> marks_;  // by the page's index
  bool takes_all_ = false;
};

}  // namespace farspan
