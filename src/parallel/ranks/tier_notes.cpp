#include "parallel/ranks/tier_notes.h"

namespace farspan {

bool TierNote::apply(Residency& residency) const {
  switch (kind) {
    case Kind::seal:
      residency.seal(page, previous, tokens, flag);
      break;
    case Kind::set_held:
      residency.set_held(page, flag);
      break;
    case Kind::forget:
      residency.forget(page);
      break;
    case Kind::adopt:
      residency.adopt(page, previous, tokens);
      break;
    case Kind::save_snapshot:
      residency.save_snapshot(page, snapshot);
      break;
    case Kind::holds:
      return residency.holds(previous, tokens);
    case Kind::has_snapshot:
      return residency.has_snapshot(page);
    case Kind::load_snapshot:
      return residency.load_snapshot(page, snapshot);
  }
  return true;
}

void TierNotes::seal(PageId page, PageId previous, std::span<const int32_t> tokens, bool shared) {
  notes_.push_back({TierNote::Kind::seal, page, previous, shared, {tokens.begin(), tokens.end()}});
}

void TierNotes::set_held(PageId page, bool held) {
  notes_.push_back({.kind = TierNote::Kind::set_held, .page = page, .flag = held});
}

void TierNotes::forget(PageId page) { notes_.push_back({TierNote::Kind::forget, page}); }

PageId TierNotes::recall(PageId previous, std::span<const int32_t> tokens, FunctionRef<PageId()> allocate) {
  TierNote note{
      .kind = TierNote::Kind::holds, .previous = previous, .tokens = {tokens.begin(), tokens.end()}};
  if (!ask(note)) return -1;
  note.kind = TierNote::Kind::adopt;
  note.page = allocate();
  return notes_.emplace_back(std::move(note)).page;
}

void TierNotes::save_snapshot(PageId page, std::span<const WindowPages> snapshot) {
  notes_.push_back(
      {.kind = TierNote::Kind::save_snapshot, .page = page, .snapshot = {snapshot.begin(), snapshot.end()}});
}

bool TierNotes::has_snapshot(PageId page) { return ask({TierNote::Kind::has_snapshot, page}); }

bool TierNotes::load_snapshot(PageId page, std::span<const WindowPages> snapshot) {
  return ask(
      {.kind = TierNote::Kind::load_snapshot, .page = page, .snapshot = {snapshot.begin(), snapshot.end()}});
}

bool TierNotes::ask(TierNote question) {
  notes_.push_back(std::move(question));
  return ask_();
}

}  // namespace farspan
