#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "cache/lower_tiers.h"
#include "cache/prefix_index.h"
#include "cache/state_manager.h"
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
  // If set, this says whether the machine has the memory for so many pages that were never written.
  std::function<bool(int64_t)> may_grow{};
  StateOptions state{};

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

// The pages and the slots whose memory has gone to the other kind.
struct Discards {
  std::vector<PageId> pages{};
  std::vector<SlotId> slots{};
};

// The block table, the window pages and the state of one sequence.
struct SequencePages {
  std::vector<PageId> pages;
  int64_t committed = 0;  // These leading tokens will not change. They are whole reuse units.
  SequenceWindows windows;
  // Rows from here on do not follow from the tokens alone, so no other sequence may have them.
  int64_t private_from = std::numeric_limits<int64_t>::max();
  SequenceState state{};
  Salt salt = 0;
};

// Allocates the KV cache's pages, counts their references and finds cached prefixes, as vLLM's block manager
// does. It handles only integers: the PageStore has the bytes.
//
// A full page never changes and may be shared; any other has one reference at most. A page without references
// is idle: it keeps its contents until it is evicted, the least recently used first.
//
// Slots of recurrent state borrow their memory from the pages, and snapshots give it back when pages are
// wanted.
class PageManager {
 public:
  explicit PageManager(const PageManagerOptions& options);
  PageManager(const PageManager&) = delete;
  PageManager& operator=(const PageManager&) = delete;

  // Returns how many leading tokens are cached, in whole reuse units.
  int64_t match(const Prefix& prefix) const;
  // Indexes what the lower tiers have of a prefix, so that `match` finds it.
  void recall(const Prefix& prefix);
  // Returns pages for `length` tokens that start with the cached part of `prefix`, or nothing if the cache is
  // too full.
  std::optional<SequencePages> acquire(const Prefix& prefix, int64_t length);
  // Grows a sequence to `length` tokens, or returns false if the cache is too full.
  bool reserve(SequencePages& sequence, int64_t length);
  // Says that the rows of `tokens`, the sequence from its start, are written.
  void commit(SequencePages& sequence, std::span<const int32_t> tokens);
  void release(SequencePages& sequence);
  // Asks for a snapshot at `position`, from which another sequence will start.
  static void expect_fork(SequencePages& sequence, int64_t position);
  // Takes the slots that a step writes. Call it once all of that step's pages are reserved.
  StateTable plan_states(std::span<const StateManager::Span> spans);
  // Exchanges the sequence's pages that were never written for free or idle ones that were, and so already
  // have memory. This helps a machine that is short of it. Returns whether any were exchanged.
  bool reuse_written_pages(SequencePages& sequence);
  // Frees a page that has no references, and whose contents are lost.
  void forget(PageId page);

  // Returns the copies that `acquire` has promised. Make them in order, and before any row is written: that
  // is what lets a source be handed out again at once.
  std::vector<PageCopy> take_copies() { return std::exchange(copies_, {}); }
  // Returns the memory to give back, after those copies are made.
  Discards take_discards();

  StateManager& states() { return states_; }
  const StateManager& states() const { return states_; }
  WindowManager& windows() { return windows_; }
  const WindowManager& windows() const { return windows_; }
  const PageManagerOptions& options() const { return options_; }
  int64_t reuse_tokens() const { return reuse_tokens_; }
  int64_t pages_for(int64_t tokens) const;
  // A page is in use if it is referenced or idle.
  int64_t pages_in_use() const { return pages_circulating() - std::ssize(free_) - std::ssize(unwritten_); }
  int64_t pages_held() const { return pages_in_use() - std::ssize(idle_); }

 private:
  struct Page {
    int64_t ref_count = 0;
    bool written = false;                    // It has been written at some time, and so has memory.
    std::list<PageId>::iterator idle_entry;  // This is valid while the page is idle.
  };

  int64_t pages_circulating() const { return std::ssize(pages_) - std::ssize(lent_); }
  // Returns how many pages are free or can be freed, if `more` sequences were running.
  int64_t pages_available(int64_t more = 0) const {
    return options_.pages - pages_held() - states_.owed_pages(more);
  }
  int64_t pages_unborrowed() const { return options_.pages - states_.borrowed_pages(); }
  bool may_borrow() const;
  bool has_memory_for_state() const;
  void lend_pages();
  bool has_snapshot(uint64_t serial) const;
  void save_state(const SequencePages& sequence, uint64_t serial);
  void trim(PageId page, int64_t units);
  int64_t pages_held_of(const Prefix& prefix) const;
  int64_t resumable_units(std::span<const uint64_t> serials) const;
  void recall_snapshot(const Prefix& prefix, std::span<const PageId> chain);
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
  StateManager states_;
  std::vector<Page> pages_;        // every page that was ever allocated
  std::vector<PageId> free_;       // pages without contents
  std::vector<PageId> unwritten_;  // free pages that have no memory yet; only with `may_grow`
  std::list<PageId> idle_;         // cached pages without references, least recently used first
  std::vector<PageId> lent_;       // pages whose memory the slots have
  std::set<PageId> discarded_;     // those of them that have yet to give it back
  std::vector<PageCopy> copies_;
};

}  // namespace farspan
