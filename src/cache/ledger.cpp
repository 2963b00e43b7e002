#include "cache/ledger.h"

#include <algorithm>

#include "core/error.h"
#include "core/numbers.h"

namespace farspan {

Ledger::Ledger(const LedgerOptions& options)
    : options_(options),
      step_tokens_(options.reuse_tokens()),
      index_(step_tokens_, options.page_tokens / step_tokens_),
      windows_(options.windows, options.window_load, step_tokens_) {}

int64_t Ledger::pages_for(int64_t tokens) const { return ceil_div(tokens, options_.page_tokens); }

int64_t Ledger::match(std::span<const int32_t> tokens) const {
  return resumable_steps(index_.serials(tokens)) * step_tokens_;
}

int64_t Ledger::resumable_steps(std::span<const uint64_t> serials) const {
  while (!windows_.empty() && !serials.empty() && !windows_.has_tail(serials.back()))
    serials = serials.first(serials.size() - 1);
  return std::ssize(serials);
}

std::optional<Holding> Ledger::acquire(std::span<const int32_t> prefix, int64_t length) {
  FARSPAN_INVARIANT(std::ssize(prefix) <= length);
  const std::vector<uint64_t> known = index_.serials(prefix);
  const int64_t steps = resumable_steps(known);
  std::vector<PrefixIndex::Hit> hits = index_.find(prefix.first(steps * step_tokens_));
  PrefixIndex::Hit head;
  if (!hits.empty() && hits.back().steps * step_tokens_ < options_.page_tokens) {
    head = hits.back();
    hits.pop_back();
  }

  Holding holding;
  int64_t needed = pages_for(length);
  for (const PrefixIndex::Hit& hit : hits) {
    holding.pages.push_back(best_of(hit.pages));
    if (pages_[holding.pages.back()].holders > 0) --needed;
  }
  if (needed > pages_available()) return std::nullopt;

  for (const PageId page : holding.pages) hold(page);
  holding.committed = std::ssize(holding.pages) * options_.page_tokens;
  if (head.steps > 0) {
    const int64_t matched = holding.committed + head.steps * step_tokens_;
    holding.pages.push_back(continue_from(head.pages.back(), head.steps));
    holding.committed += index_.steps(holding.pages.back()) * step_tokens_;
    commit(holding, prefix.first(matched));
  }
  reserve(holding, length);

  // Others may part from the known tokens at the same place, send this prompt again, or end it differently.
  holding.windows = windows_.resume(steps > 0 && !windows_.empty() ? known[steps - 1] : 0);
  const int64_t last = std::ssize(prefix) / step_tokens_ * step_tokens_;
  holding.windows.landmarks = {std::ssize(known) * step_tokens_, last - step_tokens_, last};
  return holding;
}

bool Ledger::reserve(Holding& holding, int64_t length) {
  const int64_t missing = pages_for(length) - std::ssize(holding.pages);
  if (missing > pages_available()) return false;
  for (int64_t i = 0; i < missing; ++i) holding.pages.push_back(allocate());
  return true;
}

void Ledger::commit(Holding& holding, std::span<const int32_t> tokens) {
  FARSPAN_INVARIANT(pages_for(std::ssize(tokens)) <= std::ssize(holding.pages));
  if (!options_.reuse_prefixes) return;
  const auto page_of = [&](int64_t position) { return holding.pages[position / options_.page_tokens]; };
  for (int64_t& start = holding.committed; start + step_tokens_ <= std::ssize(tokens);
       start += step_tokens_) {
    const uint64_t step =
        index_.add(page_of(start), start > 0 ? page_of(start - 1) : -1, tokens.subspan(start, step_tokens_));
    if (!holding.windows.pools.empty())
      windows_.pass(holding.windows, step, start + step_tokens_, std::ssize(tokens));
  }
}

// Last page first, so that a prefix is evicted from its tail.
void Ledger::release(Holding& holding) {
  std::for_each(holding.pages.rbegin(), holding.pages.rend(), [&](PageId page) { let_go(page); });
  if (!holding.windows.pools.empty()) windows_.release(holding.windows);
  holding = {};
}

// Sharing a page that is held already takes no room.
PageId Ledger::best_of(std::span<const PageId> pages) const {
  return *std::ranges::max_element(pages, {}, [&](PageId page) { return pages_[page].holders; });
}

// A page to write on that starts with the first `steps` steps of `source`. That is the source itself if
// nothing is lost by it, or if it would be evicted to make room for its own copy.
PageId Ledger::continue_from(PageId source, int64_t steps) {
  if (pages_[source].holders == 0 && (index_.steps(source) == steps || pages_available() == 1)) {
    hold(source);
    index_.trim(source, steps);
    return source;
  }
  touch(source);
  copies_.push_back({.from = source, .to = allocate()});
  return copies_.back().to;
}

// A page that was written before comes ahead of a fresh one, which would take memory.
PageId Ledger::allocate() {
  PageId page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(pages_) < options_.pages) {
    page = static_cast<PageId>(pages_.size());
    pages_.emplace_back();
  } else {
    page = idle_.front();
    idle_.pop_front();
    index_.trim(page, 0);
  }
  pages_[page].holders = 1;
  return page;
}

void Ledger::hold(PageId page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
}

void Ledger::let_go(PageId page) {
  if (--pages_[page].holders > 0) return;
  if (index_.steps(page) > 0) {
    const PageId twin = index_.twin(page);
    if (twin < 0) {
      pages_[page].place = idle_.insert(idle_.end(), page);
      return;
    }
    touch(twin);
    index_.trim(page, 0);
  }
  free_.push_back(page);
}

void Ledger::touch(PageId page) {
  if (pages_[page].holders == 0) idle_.splice(idle_.end(), idle_, pages_[page].place);
}

}  // namespace farspan
