#include "cache/page_manager.h"

#include <algorithm>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

// A long prompt that is cut off, by a crash or a lost page, goes on from a snapshot at most so far back.
constexpr int64_t kSavedSnapshotTokens = 8192;

}  // namespace

PageManager::PageManager(const PageManagerOptions& options)
    : options_(options),
      reuse_tokens_(options.reuse_tokens()),
      index_(reuse_tokens_, options.page_tokens / reuse_tokens_),
      windows_(options.windows, options.window_load, reuse_tokens_),
      states_(options.state, reuse_tokens_, [this] { return may_borrow(); }) {}

int64_t PageManager::pages_for(int64_t tokens) const { return ceil_div(tokens, options_.page_tokens); }

int64_t PageManager::match(const Prefix& prefix) const {
  return resumable_units(index_.serials(prefix)) * reuse_tokens_;
}

// A model without windows or recurrent state can resume anywhere, as if every unit had a snapshot.
bool PageManager::has_snapshot(uint64_t serial) const {
  return (windows_.empty() || windows_.has_snapshot(serial)) &&
         (states_.empty() || states_.has_snapshot(serial));
}

int64_t PageManager::resumable_units(std::span<const uint64_t> serials) const {
  while (!serials.empty() && !has_snapshot(serials.back())) serials = serials.first(serials.size() - 1);
  return std::ssize(serials);
}

int64_t PageManager::pages_held_of(const Prefix& prefix) const {
  return std::ranges::count_if(index_.find(prefix), [&](const PrefixIndex::Hit& hit) {
    return pages_[best_of(hit.pages)].ref_count > 0;
  });
}

void PageManager::recall(const Prefix& prefix) {
  if (options_.tiers == nullptr || !options_.reuse_prefixes) return;
  std::vector<PageId> chain;
  int64_t idle = 0;  // The chain's idle pages are now the last to be evicted, and must not be.
  for (const PrefixIndex::Hit& hit : index_.find(prefix)) {
    touch(chain.emplace_back(best_of(hit.pages)));
    if (pages_[chain.back()].ref_count == 0) ++idle;
  }
  for (; std::ssize(chain) < std::ssize(prefix.tokens) / reuse_tokens_ && idle < pages_available(); ++idle) {
    const NextUnit next{chain.empty() ? -1 : chain.back(),
                        prefix.tokens.subspan(chain.size() * reuse_tokens_, reuse_tokens_), prefix.salt};
    const PageId page = options_.tiers->recall(next, [&] { return allocate(); });
    if (page < 0) break;
    index_.add(page, next);
    unref(chain.emplace_back(page));
  }
  if (!windows_.empty() || !states_.empty()) recall_snapshot(prefix, chain);
}

void PageManager::recall_snapshot(const Prefix& prefix, std::span<const PageId> chain) {
  const std::vector<uint64_t> serials = index_.serials(prefix);
  for (int64_t units = std::ssize(serials); units > 0 && !has_snapshot(serials[units - 1]); --units) {
    const PageId page = chain[units - 1];
    if (!options_.tiers->has_snapshot(page)) continue;
    const auto load_windows = [&](std::span<const WindowPages> pools) {
      return options_.tiers->load_snapshot(page, {.windows = {pools.begin(), pools.end()}});
    };
    const auto load_state = [&](SlotId slot) { return options_.tiers->load_snapshot(page, {.state = slot}); };
    if (states_.empty() ? windows_.restore(serials[units - 1], units * reuse_tokens_, load_windows)
                        : states_.restore(serials[units - 1], units * reuse_tokens_, load_state))
      return;
  }
}

void PageManager::save_state(const SequencePages& sequence, uint64_t serial) {
  if (options_.tiers == nullptr || serial == 0) return;
  options_.tiers->save_snapshot(sequence.pages[states_.position_of(serial) / reuse_tokens_ - 1],
                                {.state = states_.snapshot(serial)});
}

void PageManager::save_snapshot(const SequencePages& sequence, int64_t position) {
  const auto snapshot = sequence.windows.snapshots.find(position);
  if (options_.tiers == nullptr || snapshot == sequence.windows.snapshots.end() ||
      !windows_.has_snapshot(snapshot->second))
    return;
  const std::span<const WindowPages> pools = windows_.snapshot(snapshot->second);
  options_.tiers->save_snapshot(sequence.pages[position / reuse_tokens_ - 1],
                                {.windows = {pools.begin(), pools.end()}});
}

std::optional<SequencePages> PageManager::acquire(const Prefix& prefix, int64_t length) {
  FARSPAN_INVARIANT(std::ssize(prefix.tokens) <= length);
  // Recalling takes time and others' idle pages, and makes no room.
  if (options_.tiers != nullptr && pages_for(length) - pages_held_of(prefix) > pages_available())
    return std::nullopt;
  recall(prefix);
  const std::vector<uint64_t> known = index_.serials(prefix);
  const int64_t units = resumable_units(known);
  std::vector<PrefixIndex::Hit> hits = index_.find(prefix.first(units * reuse_tokens_));
  PrefixIndex::Hit head;
  if (!hits.empty() && hits.back().units * reuse_tokens_ < options_.page_tokens) {
    head = hits.back();
    hits.pop_back();
  }

  SequencePages sequence;
  sequence.salt = prefix.salt;
  int64_t needed = pages_for(length);
  for (const PrefixIndex::Hit& hit : hits) {
    sequence.pages.push_back(best_of(hit.pages));
    if (pages_[sequence.pages.back()].ref_count > 0) --needed;
  }
  if (needed > pages_available(1) || !has_memory_for_state()) return std::nullopt;

  if (!states_.empty()) {
    sequence.state =
        states_.resume(std::span(known).first(units), std::ssize(known) * reuse_tokens_, length - 1);
  }
  for (const PageId page : sequence.pages) ref(page);
  sequence.committed = std::ssize(sequence.pages) * options_.page_tokens;
  if (head.units > 0) {
    const int64_t matched = sequence.committed + head.units * reuse_tokens_;
    sequence.pages.push_back(continue_from(head.pages.back(), head.units));
    sequence.committed += index_.units(sequence.pages.back()) * reuse_tokens_;
    commit(sequence, prefix.tokens.first(matched));
  }
  // On a disk this marks it as used. The snapshots before it are not, and so are evicted first.
  if (!states_.empty() && units > 0) save_state(sequence, known[units - 1]);
  reserve(sequence, length);

  // Others may part from the known tokens at the same place, send this prompt again, or end it differently.
  sequence.windows =
      windows_.resume(units > 0 && !windows_.empty() ? known[units - 1] : 0, sequence.committed);
  const int64_t last = std::ssize(prefix.tokens) / reuse_tokens_ * reuse_tokens_;
  sequence.windows.landmarks = {std::ssize(known) * reuse_tokens_, last - reuse_tokens_, last};
  return sequence;
}

bool PageManager::has_memory_for_state() const {
  const int64_t more = states_.owed_pages(1) - states_.borrowed_pages();
  return more <= 0 || !options_.may_grow || options_.may_grow(more);
}

bool PageManager::may_borrow() const {
  const int64_t pages = options_.state.slot_pages;
  return pages_held() + pages <= pages_unborrowed() && (!options_.may_grow || options_.may_grow(pages));
}

void PageManager::expect_fork(SequencePages& sequence, int64_t position) {
  std::vector<int64_t>& landmarks = sequence.windows.landmarks;
  if (std::ranges::count(landmarks, position) == 0) landmarks.push_back(position);
  sequence.state.landmarks[position] = SnapshotKind::fork;
}

StateTable PageManager::plan_states(std::span<const StateManager::Span> spans) {
  StateTable table = states_.plan(spans);
  lend_pages();
  return table;
}

// Takes pages out of use until the others and the slots fit the budget together.
void PageManager::lend_pages() {
  while (pages_circulating() > pages_unborrowed()) {
    if (unwritten_.empty() && free_.empty()) free_.push_back(evict());
    std::vector<PageId>& unused = unwritten_.empty() ? free_ : unwritten_;
    pages_[unused.back()].written = false;
    discarded_.insert(lent_.emplace_back(unused.back()));
    unused.pop_back();
  }
}

Discards PageManager::take_discards() {
  const std::set<PageId> pages = std::exchange(discarded_, {});
  return {{pages.begin(), pages.end()}, states_.take_discarded()};
}

bool PageManager::reserve(SequencePages& sequence, int64_t length) {
  const int64_t missing = pages_for(length) - std::ssize(sequence.pages);
  if (missing > pages_available()) return false;
  for (int64_t i = 0; i < missing; ++i) sequence.pages.push_back(allocate());
  return true;
}

void PageManager::commit(SequencePages& sequence, std::span<const int32_t> tokens) {
  FARSPAN_INVARIANT(pages_for(std::ssize(tokens)) <= std::ssize(sequence.pages));
  for (int64_t i = sequence.committed / options_.page_tokens; i < pages_for(std::ssize(tokens)); ++i)
    pages_[sequence.pages[i]].written = true;
  const auto page_of = [&](int64_t position) {
    return position < 0 ? -1 : sequence.pages[position / options_.page_tokens];
  };
  for (int64_t& start = sequence.committed; start + reuse_tokens_ <= std::ssize(tokens);
       start += reuse_tokens_) {
    const NextUnit next{page_of(start - 1), tokens.subspan(start, reuse_tokens_), sequence.salt};
    const int64_t end = start + reuse_tokens_;
    const bool shared = options_.reuse_prefixes && end <= sequence.private_from;
    if (options_.tiers != nullptr) options_.tiers->seal(page_of(start), next, shared);
    if (!shared) continue;
    const uint64_t unit = index_.add(page_of(start), next);
    if (states_.reach_unit_end(sequence.state, unit, end)) save_state(sequence, unit);
    if (sequence.windows.pools.empty()) continue;
    const bool is_landmark = std::ranges::count(sequence.windows.landmarks, end) > 0;
    windows_.reach_unit_end(sequence.windows, unit, end, std::ssize(tokens));
    // A new question on the same document parts from it shortly before the prompt's end.
    for (const auto& [position, serial] : sequence.windows.snapshots) {
      if (is_landmark || (position == end && end % kSavedSnapshotTokens == 0))
        save_snapshot(sequence, position);
    }
  }
}

// The last page is released first, so that a prefix is evicted from its end.
void PageManager::release(SequencePages& sequence) {
  if (!states_.empty()) save_state(sequence, states_.release(sequence.state));
  for (int64_t count = std::ssize(sequence.pages); count > 0; --count) {
    save_snapshot(sequence, count * options_.page_tokens);
    unref(sequence.pages[count - 1]);
  }
  if (!sequence.windows.pools.empty()) windows_.release(sequence.windows);
  sequence = {};
}

bool PageManager::reuse_written_pages(SequencePages& sequence) {
  bool any = false;
  for (PageId& page : sequence.pages) {
    if (!options_.may_grow || (free_.empty() && idle_.empty())) break;
    if (pages_[page].written) continue;
    if (free_.empty()) free_.push_back(evict());
    unref(std::exchange(page, allocate()));
    any = true;
  }
  return any;
}

// Sharing a page that is held already takes no room.
PageId PageManager::best_of(std::span<const PageId> pages) const {
  return *std::ranges::max_element(pages, {}, [&](PageId page) { return pages_[page].ref_count; });
}

// Returns a page to write on that starts with the first `units` units of `source`. That is the source itself
// if nothing is lost by it, or if it would be evicted to make room for its own copy.
PageId PageManager::continue_from(PageId source, int64_t units) {
  if (pages_[source].ref_count == 0 && (index_.units(source) == units || pages_available() == 1)) {
    ref(source);
    trim(source, units);
    return source;
  }
  touch(source);
  copies_.push_back({.from = source, .to = allocate()});
  return copies_.back().to;
}

void PageManager::trim(PageId page, int64_t units) {
  for (const uint64_t serial : index_.trim(page, units)) states_.forget(serial);
}

PageId PageManager::evict() {
  const PageId page = idle_.front();
  idle_.pop_front();
  trim(page, 0);
  if (options_.tiers != nullptr) options_.tiers->forget(page);
  return page;
}

// A page that was written before comes ahead of a fresh one, which would take memory.
PageId PageManager::allocate() {
  // The last idle page may be the source of a copy.
  const auto may_grow = [&] { return !options_.may_grow || idle_.size() < 2 || options_.may_grow(1); };
  const auto is_full = [&] { return pages_circulating() >= pages_unborrowed(); };
  // Idle pages are evicted before snapshots, since evicting a page also frees the snapshot at its end.
  if (free_.empty() && unwritten_.empty() && is_full() && states_.may_shrink() &&
      (states_.has_free_slot() || idle_.size() < 2))
    states_.shrink();
  const bool has_fresh = !is_full() && std::ssize(idle_) <= options_.max_idle_pages;
  PageId page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if ((unwritten_.empty() && !has_fresh) || !may_grow()) {
    page = evict();
  } else if (!unwritten_.empty()) {
    page = unwritten_.back();
    unwritten_.pop_back();
  } else if (!lent_.empty()) {
    page = lent_.back();
    lent_.pop_back();
    discarded_.erase(page);
  } else {
    page = static_cast<PageId>(pages_.size());
    pages_.emplace_back();
  }
  pages_[page].ref_count = 1;
  if (options_.tiers != nullptr) options_.tiers->set_held(page, true);
  return page;
}

void PageManager::ref(PageId page) {
  if (pages_[page].ref_count++ > 0) return;
  idle_.erase(pages_[page].idle_entry);
  if (options_.tiers != nullptr) options_.tiers->set_held(page, true);
}

void PageManager::unref(PageId page) {
  if (--pages_[page].ref_count > 0) return;
  if (options_.tiers != nullptr) options_.tiers->set_held(page, false);
  if (index_.units(page) > 0) {
    const PageId twin = index_.twin(page);
    if (twin < 0) {
      pages_[page].idle_entry = idle_.insert(idle_.end(), page);
      return;
    }
    touch(twin);
  }
  make_free(page);
}

void PageManager::make_free(PageId page) {
  trim(page, 0);
  if (options_.tiers != nullptr) options_.tiers->forget(page);
  (options_.may_grow && !pages_[page].written ? unwritten_ : free_).push_back(page);
}

void PageManager::forget(PageId page) {
  FARSPAN_INVARIANT(pages_[page].ref_count == 0);
  if (index_.units(page) == 0) return;  // It is free already.
  idle_.erase(pages_[page].idle_entry);
  make_free(page);
}

void PageManager::touch(PageId page) {
  if (pages_[page].ref_count == 0) idle_.splice(idle_.end(), idle_, pages_[page].idle_entry);
}

}  // namespace farspan
