#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <stdexcept>
#include <vector>

#include "cache/next_unit.h"
#include "cache/window_manager.h"
#include "core/batch.h"
#include "core/function_ref.h"

namespace farspan {

// Where the memory has what a sequence needs, beside its pages, to go on from the end of a page.
struct SnapshotPlace {
  std::vector<WindowPages> windows{};  // one for each pool
  SlotId state = -1;
};

// The page manager's interface to a page store that has a disk under its memory. A page is then exactly one
// reuse unit. The page manager calls only between steps.
class LowerTiers {
 public:
  virtual ~LowerTiers() = default;

  // Marks the page as full and immutable.
  virtual void seal(PageId page, const NextUnit& next, bool shared) = 0;
  virtual void set_held(PageId page, bool held) = 0;
  // Drops the page's contents, since its id is about to be used again.
  virtual void forget(PageId page) = 0;
  // If the page of this unit is stored, allocates a page id for it and returns that.
  // Otherwise returns -1.
  virtual PageId recall(const NextUnit& next, FunctionRef<PageId()> allocate) = 0;

  // `snapshot` is that at the end of the page.
  virtual void save_snapshot(PageId page, const SnapshotPlace& snapshot) = 0;
  virtual bool has_snapshot(PageId page) = 0;
  virtual bool load_snapshot(PageId page, const SnapshotPlace& snapshot) = 0;
};

// The two exceptions below abandon a step.

// Some pages are in no tier any more, and must be computed again.
struct PagesLost : std::exception {
  explicit PagesLost(std::vector<PageId> lost) : pages(std::move(lost)) {}
  std::vector<PageId> pages;
};

// Memory is full of held pages, or the machine has no more, and no disk takes them. The message says what the
// user can do.
struct NoRoom : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace farspan
