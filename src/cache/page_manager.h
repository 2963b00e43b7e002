#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cache/lower_tiers.h"
#include "cache/prefix_index.h"
#include "cache/window_manager.h"
#include "core/batch.h"

namespace farspan {

struct PageManagerOptions {
  int64_t pages = 0;
  int64_t page_tokens = 128;  // a power of two
  bool reuse_prefixes = true;
  std::vector<Window> windows{};  // by pool
  WindowLoad window_load{};
  LowerTiers* tiers = nullptr;  // if there are any; they outlive the page manager
  // Knowing of a page takes memory too, and one that is forgotten can be recalled. More than a sequence has.
  int64_t max_idle_pages = std::numeric_limits<int64_t>::max();
  // If set, a page that was never written takes memory that the machine may lack. This says if it has some.
  std::function<bool()> may_grow{};

  // Prefixes are reused in units of so many tokens.
  int64_t reuse_tokens() const { return std::min<int64_t>(128, page_tokens); }
  int64_t window_pages(size_t pool) const {
    return farspan::window_pages(windows[pool], window_load, reuse_tokens());
  }
};

struct PageCopy {
  PageId from = 0;
  PageId to = 0;
};

// The pages of one sequence.
struct SequencePages {
  std::vector<PageId> pages;
  int64_t committed = 0;  // leading tokens that will not change: a whole number of units
  SequenceWindows windows;
  // Rows from here on do not follow from the tokens alone, so no other sequence may have them.
  int64_t private_from = std::numeric_limits<int64_t>::max();
};

// Who holds which page, and what it contains. Integers only: the bytes are the PageStore's.
//
// A full page never changes and may be shared; any other has one holder at most. A page that nobody holds
// keeps its contents until its room is needed, the least recently used going first.
class PageManager {
 public:
  explicit PageManager(const PageManagerOptions& options);

  // How many leading tokens need not be computed: a whole number of units.
  int64_t match(std::span<const int32_t> tokens) const;
  // Takes in what the lower tiers have of these tokens, so that it matches.
  void recall(std::span<const int32_t> tokens);
  // Room for `length` tokens that starts with what `prefix` matches, or nothing if the cache is too full.
  std::optional<SequencePages> acquire(std::span<const int32_t> prefix, int64_t length);
  // Grows a sequence to `length` tokens, or returns false if the cache is too full.
  bool reserve(SequencePages& sequence, int64_t length);
  // Says that the rows of `tokens`, the sequence from its start, are written.
  void commit(SequencePages& sequence, std::span<const int32_t> tokens);
  void release(SequencePages& sequence);
  // For a machine that is short of memory: exchanges the sequence's pages that were never written for ones
  // that were, and that nobody holds. Returns whether there were any.
  bool reuse_written_pages(SequencePages& sequence);
  // Of a page that nobody holds, and whose contents are gone.
  void forget(PageId page);

  // The copies that `acquire` has promised. Make them in order, and before any row is written: that is what
  // lets a source be handed out again at once.
  std::vector<PageCopy> take_copies() { return std::exchange(copies_, {}); }

  WindowManager& windows() { return windows_; }
  const WindowManager& windows() const { return windows_; }
  const PageManagerOptions& options() const { return options_; }
  int64_t reuse_tokens() const { return reuse_tokens_; }
  int64_t pages_for(int64_t tokens) const;
  // Held, or kept for reuse.
  int64_t pages_in_use() const { return std::ssize(pages_) - std::ssize(free_) - std::ssize(unwritten_); }
  int64_t pages_held() const { return pages_in_use() - std::ssize(idle_); }

 private:
  struct Page {
    int64_t ref_count = 0;
    bool written = false;                    // ever
    std::list<PageId>::iterator idle_entry;  // in idle_, while it is there
  };

  int64_t pages_available() const { return options_.pages - pages_held(); }
  int64_t pages_held_of(std::span<const int32_t> tokens) const;
  int64_t resumable_units(std::span<const uint64_t> serials) const;
  void recall_snapshot(std::span<const int32_t> tokens, std::span<const PageId> chain);
  void save_snapshot(const SequencePages& sequence, int64_t position);
  PageId best_of(std::span<const PageId> pages) const;
  PageId continue_from(PageId source, int64_t units);
  PageId allocate();
  PageId evict();
  void ref(PageId page);
  void unref(PageId page);
  void make_free(PageId page);
  void touch(PageId page);

  PageManagerOptions options_;
  int64_t reuse_tokens_;
  PrefixIndex index_;
  WindowManager windows_;
  std::vector<Page> pages_;        // those ever handed out
  std::vector<PageId> free_;       // of no use to anyone
  std::vector<PageId> unwritten_;  // likewise, but without memory; only with `may_grow`
  std::list<PageId> idle_;         // kept for reuse, least recently used first
  std::vector<PageCopy> copies_;
};

}  // namespace farspan
