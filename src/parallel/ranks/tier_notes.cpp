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
    case Kind::save_tail:
      residency.save_tail(page, tail);
      break;
    case Kind::holds:
      return residency.holds(previous, tokens);
    case Kind::has_tail:
      return residency.has_tail(page);
    case Kind::load_tail:
      return residency.load_tail(page, tail);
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

void TierNotes::save_tail(PageId page, std::span<const WindowPages> tail) {
  notes_.push_back({.kind = TierNote::Kind::save_tail, .page = page, .tail = {tail.begin(), tail.end()}});
}

bool TierNotes::has_tail(PageId page) { return ask({TierNote::Kind::has_tail, page}); }

bool TierNotes::load_tail(PageId page, std::span<const WindowPages> tail) {
  return ask({.kind = TierNote::Kind::load_tail, .page = page, .tail = {tail.begin(), tail.end()}});
}

bool TierNotes::ask(TierNote question) {
  notes_.push_back(std::move(question));
  return ask_();
}

}  // namespace farspan
