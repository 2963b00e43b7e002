#include "parallel/ranks/tier_calls.h"

namespace farspan {

bool TierCall::apply(Residency& residency) const {
  const NextUnit next{previous, tokens, salt};
  switch (kind) {
    case Kind::seal:
      residency.seal(page, next, flag);
      break;
    case Kind::set_held:
      residency.set_held(page, flag);
      break;
    case Kind::forget:
      residency.forget(page);
      break;
    case Kind::adopt:
      residency.adopt(page, next);
      break;
    case Kind::save_snapshot:
      residency.save_snapshot(page, snapshot);
      break;
    case Kind::holds:
      return residency.holds(next);
    case Kind::has_snapshot:
      return residency.has_snapshot(page);
    case Kind::load_snapshot:
      return residency.load_snapshot(page, snapshot);
  }
  return true;
}

void TierCallQueue::seal(PageId page, const NextUnit& next, bool shared) {
  calls_.push_back({TierCall::Kind::seal,
                    page,
                    next.previous,
                    shared,
                    {next.tokens.begin(), next.tokens.end()},
                    next.salt});
}

void TierCallQueue::set_held(PageId page, bool held) {
  calls_.push_back({.kind = TierCall::Kind::set_held, .page = page, .flag = held});
}

void TierCallQueue::forget(PageId page) { calls_.push_back({TierCall::Kind::forget, page}); }

PageId TierCallQueue::recall(const NextUnit& next, FunctionRef<PageId()> allocate) {
  TierCall note{.kind = TierCall::Kind::holds,
                .previous = next.previous,
                .tokens = {next.tokens.begin(), next.tokens.end()},
                .salt = next.salt};
  if (!ask(note)) return -1;
  note.kind = TierCall::Kind::adopt;
  note.page = allocate();
  return calls_.emplace_back(std::move(note)).page;
}

void TierCallQueue::save_snapshot(PageId page, const SnapshotPlace& snapshot) {
  calls_.push_back({.kind = TierCall::Kind::save_snapshot, .page = page, .snapshot = snapshot});
}

bool TierCallQueue::has_snapshot(PageId page) { return ask({TierCall::Kind::has_snapshot, page}); }

bool TierCallQueue::load_snapshot(PageId page, const SnapshotPlace& snapshot) {
  return ask({.kind = TierCall::Kind::load_snapshot, .page = page, .snapshot = snapshot});
}

bool TierCallQueue::ask(TierCall question) {
  calls_.push_back(std::move(question));
  return ask_();
}

}  // namespace farspan
