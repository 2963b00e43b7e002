#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "core/function_ref.h"
#include "core/state.h"

namespace farspan {

// Wherever a prompt is edited, there is a snapshot at most so far before.
constexpr int64_t kSnapshotInterval = 4096;

struct StateOptions {
  int64_t reserved_slots = 0;  // These have memory of their own. A model without state has none.
  int64_t max_slots = 0;
  int64_t slot_pages = 0;  // Each further slot borrows the memory of so many pages.
  int64_t max_snapshots = 0;
  int64_t max_drafts = 0;             // that a slot has room for
  bool snapshots_are_stored = false;  // A disk keeps each one but those of kind `progress`.
};

// Why a snapshot is kept, by rising chance that a request starts there.
enum class SnapshotKind : uint8_t {
  progress,  // the latest of a running sequence, which its next one replaces
  interval,
  passed,    // a landmark that a later request has gone beyond, or left aside
  landmark,  // near the end of a prompt or an answer, or where a request resumed
  fork,      // where two prompts have parted
};

// The recurrent state of one sequence.
struct SequenceState {
  SlotId current = -1;
  int64_t position = 0;  // `current` has so many tokens, and perhaps some drafts after them.
  std::map<int64_t, SnapshotKind> landmarks;
  std::vector<uint64_t> chain;  // the serials of the snapshots that it has passed or taken, in order

  // These are written by the step that is planned.
  SlotId next = -1;
  std::map<int64_t, SlotId> pending;  // snapshots, by position
};

// Allocates the slots of recurrent state, and chooses which snapshots to keep. It handles only integers.
//
// A prefix can be reused only where a snapshot is kept: the state at the end of a reuse unit, identified by
// that unit's serial in the PrefixIndex. A snapshot never changes, and sequences start from it without a
// copy. Each running sequence is owed two slots, and snapshots have only what those leave.
class StateManager {
 public:
  // `may_borrow` says whether there are the pages for one more slot that is not owed.
  StateManager(const StateOptions& options, int64_t reuse_tokens, std::function<bool()> may_borrow);

  bool empty() const { return options_.reserved_slots == 0; }
  bool has_snapshot(uint64_t serial) const { return snapshots_.contains(serial); }
  SlotId snapshot(uint64_t serial) const { return snapshots_.at(serial).slot; }
  // Makes a snapshot for the reuse unit that ends at `position`, if `fill` can give its slot the state.
  bool restore(uint64_t serial, int64_t position, FunctionRef<bool(SlotId)> fill);
  // Drops any snapshot of a unit whose pages are gone.
  void forget(uint64_t serial);

  // Starts a sequence after the units of `reused`, of which the last has a snapshot. Earlier prompts had its
  // first `known` tokens, and a later one may have its first `length`.
  SequenceState resume(std::span<const uint64_t> reused, int64_t known, int64_t length);
  // Returns how far a step from `begin` may go, if the disk is to get each snapshot on the way.
  int64_t reach(const SequenceState& sequence, int64_t begin, int64_t goal) const;

  // The positions [begin, end) of a sequence that one step computes. Those from `certain` on are drafts.
  struct Span {
    SequenceState* sequence;
    int64_t begin;
    int64_t certain;
    int64_t end;
  };
  // Takes the slots that a step writes.
  StateTable plan(std::span<const Span> spans);
  // Records that the step ran.
  void advance(SequenceState& sequence, int64_t certain);
  // Keeps the snapshot that the step wrote for the unit that ends at `position`, if any. Returns whether a
  // disk should store it.
  bool reach_unit_end(SequenceState& sequence, uint64_t serial, int64_t position);
  // Frees what the latest step has not kept: all its slots if it was abandoned, and rejected drafts'
  // snapshots.
  void end_step(SequenceState& sequence);
  // Returns the serial of a snapshot that a disk should now store, or 0.
  uint64_t release(SequenceState& sequence);
  int64_t position_of(uint64_t serial) const { return snapshots_.at(serial).position; }

  int64_t slots_in_use() const { return slots() - std::ssize(free_); }
  int64_t borrowed_pages() const { return pages_of(slots()); }
  // Returns the pages that would be borrowed without any snapshot, if `more` sequences were running.
  int64_t owed_pages(int64_t more) const { return pages_of(2 * (running_ + more)); }
  bool has_free_slot() const { return !free_.empty(); }
  bool may_shrink() const { return borrowed_pages() > owed_pages(0); }
  // Gives up a free slot, or else the snapshot that is worth the least.
  void shrink();
  // Returns the slots that have been given up since the last call, and still are.
  std::vector<SlotId> take_discarded();

 private:
  struct Snapshot {
    SlotId slot = 0;
    int64_t position = 0;
    SnapshotKind kind = SnapshotKind::progress;
    uint64_t parent = 0;  // the snapshot that a request would go back to without this one
    int64_t used = 0;     // the clock when a request last had its prefix
  };

  int64_t slots() const { return std::ssize(ref_counts_) - std::ssize(given_up_); }
  int64_t pages_of(int64_t slots) const;
  void pass_over_branches(uint64_t serial);
  SnapshotKind kind_at(const SequenceState& sequence, int64_t position) const;
  std::vector<int64_t> wanted(const SequenceState& sequence, int64_t begin, int64_t end) const;
  uint64_t latest(const SequenceState& sequence) const;
  double worth(const Snapshot& snapshot) const;
  uint64_t cheapest() const;
  bool has_spare_slot() const;
  bool make_room(const SequenceState& sequence, int64_t position);
  SlotId take_slot();
  SlotId take_owed_slot();
  void unref(SlotId slot);
  void drop(uint64_t serial);

  StateOptions options_;
  int64_t reuse_tokens_;
  std::function<bool()> may_borrow_;
  std::vector<int32_t> ref_counts_;  // each slot's references; a snapshot counts as one
  std::vector<SlotId> free_;
  std::set<SlotId> given_up_;  // These have no memory.
  std::set<SlotId> discarded_;
  std::map<uint64_t, Snapshot> snapshots_;
  int64_t pending_ = 0;
  int64_t running_ = 0;
  int64_t clock_ = 0;  // It counts the sequences that have started.
};

}  // namespace farspan
