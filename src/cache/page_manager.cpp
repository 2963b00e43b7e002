#include "cache/page_manager.h"

#include <algorithm>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

// A long prompt that is cut off, by a crash or a lost page, goes on from a tail at most so far back.
constexpr int64_t kSavedTailTokens = 8192;

}  // namespace

PageManager::PageManager(const PageManagerOptions& options)
    : options_(options),
      step_tokens_(options.reuse_tokens()),
      index_(step_tokens_, options.page_tokens / step_tokens_),
      windows_(options.windows, options.window_load, step_tokens_) {}

int64_t PageManager::pages_for(int64_t tokens) const { return ceil_div(tokens, options_.page_tokens); }

int64_t PageManager::match(std::span<const int32_t> tokens) const {
  return resumable_steps(index_.serials(tokens)) * step_tokens_;
}

int64_t PageManager::resumable_steps(std::span<const uint64_t> serials) const {
  while (!windows_.empty() && !serials.empty() && !windows_.has_tail(serials.back()))
    serials = serials.first(serials.size() - 1);
  return std::ssize(serials);
}

int64_t PageManager::pages_held_of(std::span<const int32_t> tokens) const {
  return std::ranges::count_if(index_.find(tokens), [&](const PrefixIndex::Hit& hit) {
    return pages_[best_of(hit.pages)].holders > 0;
  });
}

void PageManager::recall(std::span<const int32_t> tokens) {
  if (options_.tiers == nullptr || !options_.reuse_prefixes) return;
  std::vector<PageId> chain;
  int64_t idle = 0;  // of the chain: these are now the last to be evicted, and must not be
  for (const PrefixIndex::Hit& hit : index_.find(tokens)) {
    touch(chain.emplace_back(best_of(hit.pages)));
    if (pages_[chain.back()].holders == 0) ++idle;
  }
  for (; std::ssize(chain) < std::ssize(tokens) / step_tokens_ && idle < pages_available(); ++idle) {
    const PageId previous = chain.empty() ? -1 : chain.back();
    const std::span<const int32_t> step = tokens.subspan(chain.size() * step_tokens_, step_tokens_);
    const PageId page = options_.tiers->recall(previous, step, [&] { return allocate(); });
    if (page < 0) break;
    index_.add(page, previous, step);
    let_go(chain.emplace_back(page));
  }
  if (!windows_.empty()) recall_tail(tokens, chain);
}

void PageManager::recall_tail(std::span<const int32_t> tokens, std::span<const PageId> chain) {
  const std::vector<uint64_t> serials = index_.serials(tokens);
  for (int64_t steps = std::ssize(serials); steps > 0 && !windows_.has_tail(serials[steps - 1]); --steps) {
    const PageId page = chain[steps - 1];
    const auto load = [&](std::span<const WindowPages> tail) {
      return options_.tiers->load_tail(page, tail);
    };
    if (options_.tiers->has_tail(page) && windows_.restore(serials[steps - 1], steps * step_tokens_, load))
      return;
  }
}

void PageManager::save_tail(const SequencePages& holding, int64_t position) {
  const auto tail = holding.windows.tails.find(position);
  if (options_.tiers == nullptr || tail == holding.windows.tails.end() || !windows_.has_tail(tail->second))
    return;
  options_.tiers->save_tail(holding.pages[position / step_tokens_ - 1], windows_.tail(tail->second));
}

std::optional<SequencePages> PageManager::acquire(std::span<const int32_t> prefix, int64_t length) {
  FARSPAN_INVARIANT(std::ssize(prefix) <= length);
  // Recalling takes time and others' idle pages, and makes no room.
  if (options_.tiers != nullptr && pages_for(length) - pages_held_of(prefix) > pages_available())
    return std::nullopt;
  recall(prefix);
  const std::vector<uint64_t> known = index_.serials(prefix);
  const int64_t steps = resumable_steps(known);
  std::vector<PrefixIndex::Hit> hits = index_.find(prefix.first(steps * step_tokens_));
  PrefixIndex::Hit head;
  if (!hits.empty() && hits.back().steps * step_tokens_ < options_.page_tokens) {
    head = hits.back();
    hits.pop_back();
  }

  SequencePages holding;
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
  holding.windows = windows_.resume(steps > 0 && !windows_.empty() ? known[steps - 1] : 0, holding.committed);
  const int64_t last = std::ssize(prefix) / step_tokens_ * step_tokens_;
  holding.windows.landmarks = {std::ssize(known) * step_tokens_, last - step_tokens_, last};
  return holding;
}

bool PageManager::reserve(SequencePages& holding, int64_t length) {
  const int64_t missing = pages_for(length) - std::ssize(holding.pages);
  if (missing > pages_available()) return false;
  for (int64_t i = 0; i < missing; ++i) holding.pages.push_back(allocate());
  return true;
}

void PageManager::commit(SequencePages& holding, std::span<const int32_t> tokens) {
  FARSPAN_INVARIANT(pages_for(std::ssize(tokens)) <= std::ssize(holding.pages));
  for (int64_t i = holding.committed / options_.page_tokens; i < pages_for(std::ssize(tokens)); ++i)
    pages_[holding.pages[i]].written = true;
  const auto page_of = [&](int64_t position) {
    return position < 0 ? -1 : holding.pages[position / options_.page_tokens];
  };
  for (int64_t& start = holding.committed; start + step_tokens_ <= std::ssize(tokens);
       start += step_tokens_) {
    const std::span<const int32_t> own = tokens.subspan(start, step_tokens_);
    const int64_t end = start + step_tokens_;
    const bool shared = options_.reuse_prefixes && end <= holding.private_from;
    if (options_.tiers != nullptr) options_.tiers->seal(page_of(start), page_of(start - 1), own, shared);
    if (!shared) continue;
    const uint64_t step = index_.add(page_of(start), page_of(start - 1), own);
    if (holding.windows.pools.empty()) continue;
    const bool is_landmark = std::ranges::count(holding.windows.landmarks, end) > 0;
    windows_.pass(holding.windows, step, end, std::ssize(tokens));
    // A new question on the same document parts from it shortly before the prompt's end.
    for (const auto& [position, serial] : holding.windows.tails) {
      if (is_landmark || (position == end && end % kSavedTailTokens == 0)) save_tail(holding, position);
    }
  }
}

// Last page first, so that a prefix is evicted from its end.
void PageManager::release(SequencePages& holding) {
  for (int64_t count = std::ssize(holding.pages); count > 0; --count) {
    save_tail(holding, count * options_.page_tokens);
    let_go(holding.pages[count - 1]);
  }
  if (!holding.windows.pools.empty()) windows_.release(holding.windows);
  holding = {};
}

bool PageManager::reuse_written_pages(SequencePages& holding) {
  bool any = false;
  for (PageId& page : holding.pages) {
    if (!options_.may_grow || (free_.empty() && idle_.empty())) break;
    if (pages_[page].written) continue;
    if (free_.empty()) free_.push_back(evict());
    let_go(std::exchange(page, allocate()));
    any = true;
  }
  return any;
}

// Sharing a page that is held already takes no room.
PageId PageManager::best_of(std::span<const PageId> pages) const {
  return *std::ranges::max_element(pages, {}, [&](PageId page) { return pages_[page].holders; });
}

// A page to write on that starts with the first `steps` steps of `source`. That is the source itself if
// nothing is lost by it, or if it would be evicted to make room for its own copy.
PageId PageManager::continue_from(PageId source, int64_t steps) {
  if (pages_[source].holders == 0 && (index_.steps(source) == steps || pages_available() == 1)) {
    hold(source);
    index_.trim(source, steps);
    return source;
  }
  touch(source);
  copies_.push_back({.from = source, .to = allocate()});
  return copies_.back().to;
}

PageId PageManager::evict() {
  const PageId page = idle_.front();
  idle_.pop_front();
  index_.trim(page, 0);
  if (options_.tiers != nullptr) options_.tiers->forget(page);
  return page;
}

// A page that was written before comes ahead of a fresh one, which would take memory.
PageId PageManager::allocate() {
  // The last idle page may be the source of a copy.
  const auto may_grow = [&] { return !options_.may_grow || idle_.size() < 2 || options_.may_grow(); };
  const bool has_fresh = std::ssize(pages_) < options_.pages && std::ssize(idle_) <= options_.max_idle_pages;
  PageId page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if ((unwritten_.empty() && !has_fresh) || !may_grow()) {
    page = evict();
  } else if (!unwritten_.empty()) {
    page = unwritten_.back();
    unwritten_.pop_back();
  } else {
    page = static_cast<PageId>(pages_.size());
    pages_.emplace_back();
  }
  pages_[page].holders = 1;
  if (options_.tiers != nullptr) options_.tiers->set_held(page, true);
  return page;
}

void PageManager::hold(PageId page) {
  if (pages_[page].holders++ > 0) return;
  idle_.erase(pages_[page].place);
  if (options_.tiers != nullptr) options_.tiers->set_held(page, true);
}

void PageManager::let_go(PageId page) {
  if (--pages_[page].holders > 0) return;
  if (options_.tiers != nullptr) options_.tiers->set_held(page, false);
  if (index_.steps(page) > 0) {
    const PageId twin = index_.twin(page);
    if (twin < 0) {
      pages_[page].place = idle_.insert(idle_.end(), page);
      return;
    }
    touch(twin);
  }
  make_free(page);
}

void PageManager::make_free(PageId page) {
  index_.trim(page, 0);
  if (options_.tiers != nullptr) options_.tiers->forget(page);
  (options_.may_grow && !pages_[page].written ? unwritten_ : free_).push_back(page);
}

void PageManager::forget(PageId page) {
  FARSPAN_INVARIANT(pages_[page].holders == 0);
  if (index_.steps(page) == 0) return;  // it is free already
  idle_.erase(pages_[page].place);
  make_free(page);
}

void PageManager::touch(PageId page) {
  if (pages_[page].holders == 0) idle_.splice(idle_.end(), idle_, pages_[page].place);
}

}  // namespace farspan
