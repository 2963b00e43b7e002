#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "core/batch.h"
#include "core/function_ref.h"
#include "core/track.h"

namespace farspan {

// The peak load on the window pools, which determines their size.
struct WindowLoad {
  int64_t sequences = 0;
  int64_t step_tokens = 0;
  int64_t snapshots = 0;
};

// Tracks with the same window share a pool of pages. Its pages are small, so that they keep few rows that
// have left the window.
int64_t window_page_rows(const Window& window);
// Returns enough pages for that load, so that no allocation fails.
int64_t window_pages(const Window& window, const WindowLoad& load, int64_t reuse_tokens);

using WindowPages = std::map<int64_t, PageId>;  // The key is the page's index in its sequence.

// The windows of one sequence.
struct SequenceWindows {
  std::vector<WindowPages> pools;
  std::vector<int64_t> landmarks;         // positions at which a request is likely to start
  std::map<int64_t, uint64_t> snapshots;  // the serials of the snapshots that it took, by position
};

// Allocates the pages of sliding-window tracks, which keep only their latest rows.
//
// A prefix can be reused only where a window snapshot is kept: the rows that the next token reads. Keeping
// every snapshot would make the windows grow like any other track. So snapshots stay at landmarks, which are
// positions where a request is likely to start, and behind a sequence's end at distances that double. A
// snapshot is identified by the serial of its last reuse unit in the PrefixIndex.
class WindowManager {
 public:
  WindowManager(std::span<const Window> windows, const WindowLoad& load, int64_t reuse_tokens);

  bool empty() const { return pools_.empty(); }
  bool has_snapshot(uint64_t serial) const { return snapshots_.contains(serial); }
  std::span<const WindowPages> snapshot(uint64_t serial) const { return snapshots_.at(serial).pools; }
  // Makes a snapshot for the reuse unit that ends at `position`, if `fill` can give its pages their rows.
  bool restore(uint64_t serial, int64_t position, FunctionRef<bool(std::span<const WindowPages>)> fill);
  // Starts a sequence from a snapshot, or from nothing if `serial` is 0.
  SequenceWindows resume(uint64_t serial, int64_t position);
  // Adds the pages that a step writes for [begin, end). Tokens from `certain` on are drafts.
  void extend(SequenceWindows& sequence, int64_t begin, int64_t certain, int64_t end);
  // Takes or drops snapshots, now that a reuse unit ends at `position` and the sequence has reached
  // `computed`.
  void reach_unit_end(SequenceWindows& sequence, uint64_t serial, int64_t position, int64_t computed);
  // Releases all pages but those that the token at `computed` reads.
  void slide(SequenceWindows& sequence, int64_t computed);
  void release(SequenceWindows& sequence);

  // The positions [begin, end) of a sequence that one step computes.
  struct Span {
    const SequenceWindows* sequence;
    int64_t begin;
    int64_t end;
  };
  // Returns a block table for each pool, with a row for each span.
  std::vector<WindowTable> tables(std::span<const Span> spans) const;
  int64_t pages_in_use(size_t pool) const {
    return std::ssize(pools_[pool].ref_counts) - std::ssize(pools_[pool].free);
  }

 private:
  struct Pool {
    Window window;
    int64_t page_rows = 0;
    int64_t capacity = 0;
    std::vector<int32_t> ref_counts{};  // one for each page
    std::vector<PageId> free{};

    void map_rows(WindowPages& pages, int64_t begin, int64_t end);
    void unref(PageId page);
  };
  struct Snapshot {
    std::vector<WindowPages> pools;
    bool is_landmark = false;
    std::list<uint64_t>::iterator list_entry{};
  };

  bool is_wanted(const SequenceWindows& sequence, int64_t position, int64_t computed) const;
  bool take_snapshot(const SequenceWindows& sequence, uint64_t serial, int64_t position);
  void make_room_for_snapshot();
  void add_snapshot(uint64_t serial, Snapshot snapshot);
  void make_landmark(uint64_t serial);
  void drop(uint64_t serial);

  std::vector<Pool> pools_;
  int64_t max_snapshots_;
  int64_t reuse_tokens_;
  std::map<uint64_t, Snapshot> snapshots_;
  std::list<uint64_t> landmarks_;  // least recently used first
  std::list<uint64_t> transient_;  // oldest first
};

}  // namespace farspan
