#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <stdexcept>
#include <vector>

#include "cache/window_manager.h"
#include "core/batch.h"
#include "core/function_ref.h"

namespace farspan {

// What a page manager tells, and asks of, a store that has a tier under its memory. A page is then one step
// of a prefix. The page manager calls only between steps.
class LowerTiers {
 public:
  virtual ~LowerTiers() = default;

  // The page is full, and follows `previous`, which is -1 at the start of a sequence.
  virtual void seal(PageId page, PageId previous, std::span<const int32_t> tokens, bool shared) = 0;
  virtual void set_held(PageId page, bool held) = 0;
  // Its contents are of no more use.
  virtual void forget(PageId page) = 0;
  // If such a page is stored, makes a new one stand for it. Returns that, or -1.
  virtual PageId recall(PageId previous, std::span<const int32_t> tokens, FunctionRef<PageId()> allocate) = 0;

  // The windows as they were at the end of the page, by pool.
  virtual void save_snapshot(PageId page, std::span<const WindowPages> snapshot) = 0;
  virtual bool has_snapshot(PageId page) = 0;
  virtual bool load_snapshot(PageId page, std::span<const WindowPages> snapshot) = 0;
};

// These two abandon a step.

// The pages are in no tier any more.
struct PagesLost : std::exception {
  explicit PagesLost(std::vector<PageId> lost) : pages(std::move(lost)) {}
  std::vector<PageId> pages;
};

// Memory is full of held pages, or the machine has no more, and no disk takes them. It says what to do.
struct NoRoom : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace farspan
