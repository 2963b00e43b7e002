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
  std::vector<Window> windows{};  // one for each pool of window pages
  WindowLoad window_load{};
  LowerTiers* tiers = nullptr;  // These are optional, and must outlive the page manager.
  // Bookkeeping for an idle page takes memory, and a forgotten one can be recalled from the disk. This limit
  // must exceed the pages of the longest sequence.
  int64_t max_idle_pages = std::numeric_limits<int64_t>::max();
  // If set, this says whether the machine has the memory for a page that was never written.
  std::function<bool()> may_grow{};

  // Returns the tokens in a reuse unit, which is the granularity of the prefix cache.
  int64_t reuse_tokens() const { return std::min<int64_t>(128, page_tokens); }
  int64_t window_pages(size_t pool) const {
    return farspan::window_pages(windows[pool], window_load, reuse_tokens());
  }
};

struct PageCopy {
  PageId from = 0;
  PageId to = 0;
};

// The block table and the window pages of one sequence.
struct SequencePages {
  std::vector<PageId> pages;
  int64_t committed = 0;  // These leading tokens will not change. They are whole reuse units.
  SequenceWindows windows;
  // Rows from here on do not follow from the tokens alone, so no other sequence may have them.
  int64_t private_from = std::numeric_limits<int64_t>::max();
};

// Allocates the KV cache's pages, counts their references and finds cached prefixes, as vLLM's block manager
// does. It handles only integers: the PageStore has the bytes.
//
// A full page never changes and may be shared; any other has one reference at most. A page without references
// is idle: it keeps its contents until it is evicted, the least recently used first.
class PageManager {
 public:
  explicit PageManager(const PageManagerOptions& options);

  // Returns how many leading tokens are cached, in whole reuse units.
  int64_t match(std::span<const int32_t> tokens) const;
  // Indexes what the lower tiers have of these tokens, so that `match` finds it.
  void recall(std::span<const int32_t> tokens);
  // Returns pages for `length` tokens that start with the cached part of `prefix`, or nothing if the cache is
  // too full.
  std::optional<SequencePages> acquire(std::span<const int32_t> prefix, int64_t length);
  // Grows a sequence to `length` tokens, or returns false if the cache is too full.
  bool reserve(SequencePages& sequence, int64_t length);
  // Says that the rows of `tokens`, the sequence from its start, are written.
  void commit(SequencePages& sequence, std::span<const int32_t> tokens);
  void release(SequencePages& sequence);
  // Exchanges the sequence's pages that were never written for free or idle ones that were, and so already
  // have memory. This helps a machine that is short of it. Returns whether any were exchanged.
  bool reuse_written_pages(SequencePages& sequence);
  // Frees a page that has no references, and whose contents are lost.
  void forget(PageId page);

  // Returns the copies that `acquire` has promised. Make them in order, and before any row is written: that
  // is what lets a source be handed out again at once.
  std::vector<PageCopy> take_copies() { return std::exchange(copies_, {}); }

  WindowManager& windows() { return windows_; }
  const WindowManager& windows() const { return windows_; }
  const PageManagerOptions& options() const { return options_; }
  int64_t reuse_tokens() const { return reuse_tokens_; }
  int64_t pages_for(int64_t tokens) const;
  // A page is in use if it is referenced or idle.
  int64_t pages_in_use() const { return std::ssize(pages_) - std::ssize(free_) - std::ssize(unwritten_); }
  int64_t pages_held() const { return pages_in_use() - std::ssize(idle_); }

 private:
  struct Page {
    int64_t ref_count = 0;
    bool written = false;                    // It has been written at some time, and so has memory.
    std::list<PageId>::iterator idle_entry;  // This is valid while the page is idle.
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
  std::vector<Page> pages_;        // every page that was ever allocated
  std::vector<PageId> free_;       // pages without contents
  std::vector<PageId> unwritten_;  // free pages that have no memory yet; only with `may_grow`
  std::list<PageId> idle_;         // cached pages without references, least recently used first
  std::vector<PageCopy> copies_;
};

}  // namespace farspan
