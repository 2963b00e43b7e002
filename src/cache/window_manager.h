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

// The most that is asked of the windows at once.
struct WindowLoad {
  int64_t sequences = 0;
  int64_t step_tokens = 0;
  int64_t snapshots = 0;
};

// Tracks with the same window share a pool of pages. These are small, so that little is kept in vain.
int64_t window_page_rows(const Window& window);
// Enough for that load, so that no allocation fails. Prefixes are reused in steps of `reuse_tokens`.
int64_t window_pages(const Window& window, const WindowLoad& load, int64_t reuse_tokens);

using WindowPages = std::map<int64_t, PageId>;  // by the number of pages before it in its sequence

// The windows of one sequence.
struct SequenceWindows {
  std::vector<WindowPages> pools;
  std::vector<int64_t> landmarks;         // positions at which a request is likely to start
  std::map<int64_t, uint64_t> snapshots;  // those that it left in passing, by position
};

// Who holds the pages of tracks that keep only their latest rows.
//
// A prefix can be reused only where its snapshot is kept: the rows that the next token reads. Keeping every
// snapshot would make the windows grow like any other track. So snapshots stay at landmarks, and behind a
// sequence's end at distances that double. They are known by the serial of their last step in the
// PrefixIndex.
class WindowManager {
 public:
  WindowManager(std::span<const Window> windows, const WindowLoad& load, int64_t reuse_tokens);

  bool empty() const { return pools_.empty(); }
  bool has_snapshot(uint64_t serial) const { return snapshots_.contains(serial); }
  std::span<const WindowPages> snapshot(uint64_t serial) const { return snapshots_.at(serial).pools; }
  // Makes a snapshot for the step that ends at `position`, if `fill` can give its pages their rows.
  bool restore(uint64_t serial, int64_t position, FunctionRef<bool(std::span<const WindowPages>)> fill);
  // Starts from the snapshot of such a step, or with 0 from nothing.
  SequenceWindows resume(uint64_t serial, int64_t position);
  // Adds the pages that a step writes. The sequence will go on from `certain` or later.
  void extend(SequenceWindows& sequence, int64_t begin, int64_t certain, int64_t end);
  // Says that a step ends at `position`, and that the sequence has come as far as `computed`.
  void reach_unit_end(SequenceWindows& sequence, uint64_t serial, int64_t position, int64_t computed);
  // Lets go of all but what the token at `computed` reads.
  void slide(SequenceWindows& sequence, int64_t computed);
  void release(SequenceWindows& sequence);

  // One for each pool, with a row for each sequence, whose step covers the given positions.
  struct Span {
    const SequenceWindows* sequence;
    int64_t begin;
    int64_t end;
  };
  std::vector<WindowTable> tables(std::span<const Span> spans) const;
  int64_t pages_in_use(size_t pool) const {
    return std::ssize(pools_[pool].ref_counts) - std::ssize(pools_[pool].free);
  }

 private:
  struct Pool {
    Window window;
    int64_t page_rows = 0;
    int64_t capacity = 0;
    std::vector<int32_t> ref_counts{};  // of the pages ever handed out
    std::vector<PageId> free{};

    void map_rows(WindowPages& pages, int64_t begin, int64_t end);
    void unref(PageId page);
  };
  struct Snapshot {
    std::vector<WindowPages> pools;
    bool is_landmark = false;
    std::list<uint64_t>::iterator place{};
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
  std::list<uint64_t> passing_;    // oldest first
};

}  // namespace farspan
