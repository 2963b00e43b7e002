#include "cache/window_manager.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

// A tail that a sequence has passed lives for so many steps, and twice as long for each factor of 2 in its
// place.
constexpr int64_t kMinLifetime = 4;

}  // namespace

int64_t window_page_rows(const Window& window) {
  return std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(window.unit + window.back) / 2)), 1, 16);
}

int64_t window_pages(const Window& window, const WindowLoad& load, int64_t reuse_tokens) {
  const int64_t rows = window_page_rows(window);
  const int64_t at_rest = ceil_div(window.unit - 1 + window.back, rows) + 1;
  const int64_t tail = ceil_div(window.back, rows);
  int64_t in_step = ceil_div(load.step_tokens, rows) + load.sequences;
  if (window.pooled) {
    const int64_t new_tails = load.tails == 0 ? 0 : load.step_tokens / reuse_tokens + load.sequences;
    in_step = std::min(in_step, load.sequences * (at_rest + ceil_div(kMaxDrafts, rows)) + new_tails * tail);
  }
  return load.sequences * at_rest + in_step + load.tails * tail;
}

void WindowManager::Pool::cover(WindowPages& pages, int64_t begin, int64_t end) {
  for (int64_t index = begin / page_rows; begin < end && index * page_rows < end; ++index) {
    if (pages.contains(index)) continue;
    if (free.empty()) {
      FARSPAN_INVARIANT(std::ssize(holders) < capacity);
      free.push_back(static_cast<PageId>(holders.size()));
      holders.push_back(0);
    }
    holders[free.back()] = 1;
    pages.emplace(index, free.back());
    free.pop_back();
  }
}

void WindowManager::Pool::let_go(PageId page) {
  if (--holders[page] == 0) free.push_back(page);
}

WindowManager::WindowManager(std::span<const Window> windows, const WindowLoad& load, int64_t reuse_tokens)
    : max_tails_(load.tails), reuse_tokens_(reuse_tokens) {
  for (const Window& window : windows) {
    pools_.push_back({window, window_page_rows(window), window_pages(window, load, reuse_tokens)});
  }
}

bool WindowManager::restore(uint64_t step, int64_t position,
                            FunctionRef<bool(std::span<const WindowPages>)> fill) {
  make_room_for_tail();
  Tail tail{.pools = std::vector<WindowPages>(pools_.size())};
  for (size_t i = 0; i < pools_.size(); ++i)
    pools_[i].cover(tail.pools[i], pools_[i].window.first_row(position), position);
  add_tail(step, std::move(tail));
  if (!fill(this->tail(step))) drop(step);
  return has_tail(step);
}

SequenceWindows WindowManager::resume(uint64_t step, int64_t position) {
  SequenceWindows holding;
  holding.pools.resize(pools_.size());
  if (step == 0) return holding;
  make_landmark(step);
  holding.tails[position] = step;
  holding.pools = tails_.at(step).pools;
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : holding.pools[i]) ++pools_[i].holders[page];
  }
  return holding;
}

void WindowManager::extend(SequenceWindows& holding, int64_t begin, int64_t certain, int64_t end) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    Pool& pool = pools_[i];
    const auto cover = [&](int64_t reader, int64_t last) {
      pool.cover(holding.pools[i], std::max(begin, pool.window.first_row(reader)), last);
    };
    cover(pool.window.pooled ? certain : begin, end);
    for (int64_t position = round_up(begin + 1, reuse_tokens_); position < certain;
         position += reuse_tokens_) {
      if (is_wanted(holding, position, certain)) cover(position, position);
    }
  }
}

void WindowManager::pass(SequenceWindows& holding, uint64_t step, int64_t position, int64_t computed) {
  std::erase_if(holding.tails, [&](const auto& tail) {
    if (is_wanted(holding, tail.first, computed)) return false;
    if (has_tail(tail.second) && !tails_.at(tail.second).is_landmark) drop(tail.second);
    return true;
  });
  if (!is_wanted(holding, position, computed) || (!has_tail(step) && !keep(holding, step, position))) return;
  holding.tails[position] = step;
  if (std::erase(holding.landmarks, position) > 0) make_landmark(step);
}

void WindowManager::slide(SequenceWindows& holding, int64_t computed) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    Pool& pool = pools_[i];
    const int64_t first = pool.window.first_row(computed);
    std::erase_if(holding.pools[i], [&](const auto& held) {
      const bool is_read = std::max(first, held.first * pool.page_rows) <
                           std::min(computed, (held.first + 1) * pool.page_rows);
      if (!is_read) pool.let_go(held.second);
      return !is_read;
    });
  }
}

// The next turn of a conversation, or the same request after preemption, starts where this one stopped.
void WindowManager::release(SequenceWindows& holding) {
  if (!holding.tails.empty() && has_tail(holding.tails.rbegin()->second))
    make_landmark(holding.tails.rbegin()->second);
  slide(holding, 0);
}

std::vector<WindowTable> WindowManager::tables(std::span<const Span> spans) const {
  std::vector<WindowTable> tables(pools_.size());
  for (size_t i = 0; i < pools_.size(); ++i) {
    const Pool& pool = pools_[i];
    WindowTable& table = tables[i];
    for (const Span& span : spans) {
      table.first_rows.push_back(
          static_cast<int32_t>(pool.window.first_row(span.begin) / kWindowAlignment * kWindowAlignment));
      table.width = std::max(table.width, ceil_div(span.end - table.first_rows.back(), pool.page_rows));
    }
    table.pages.assign(spans.size() * table.width, -1);
    for (size_t row = 0; row < spans.size(); ++row) {
      for (const auto& [index, page] : spans[row].holding->pools[i]) {
        table.pages[row * table.width + index - table.first_rows[row] / pool.page_rows] = page;
      }
    }
  }
  return tables;
}

bool WindowManager::is_wanted(const SequenceWindows& holding, int64_t position, int64_t computed) const {
  const int64_t lifetime = kMinLifetime << std::countr_zero(static_cast<uint64_t>(position / reuse_tokens_));
  return max_tails_ > 0 && ((computed - position) / reuse_tokens_ < lifetime ||
                            std::ranges::count(holding.landmarks, position) > 0);
}

bool WindowManager::keep(const SequenceWindows& holding, uint64_t step, int64_t position) {
  Tail tail{.pools = std::vector<WindowPages>(pools_.size())};
  for (size_t i = 0; i < pools_.size(); ++i) {
    const int64_t rows = pools_[i].page_rows;
    for (int64_t index = pools_[i].window.first_row(position) / rows; index < position / rows; ++index) {
      const auto held = holding.pools[i].find(index);
      if (held == holding.pools[i].end()) return false;  // it became a landmark too late
      tail.pools[i].insert(*held);
    }
  }
  make_room_for_tail();
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : tail.pools[i]) ++pools_[i].holders[page];
  }
  add_tail(step, std::move(tail));
  return true;
}

void WindowManager::make_room_for_tail() {
  if (std::ssize(tails_) == max_tails_)
    drop(2 * std::ssize(passing_) >= max_tails_ ? passing_.front() : landmarks_.front());
}

void WindowManager::add_tail(uint64_t step, Tail tail) {
  tail.place = passing_.insert(passing_.end(), step);
  tails_.emplace(step, std::move(tail));
}

void WindowManager::make_landmark(uint64_t step) {
  Tail& tail = tails_.at(step);
  landmarks_.splice(landmarks_.end(), tail.is_landmark ? landmarks_ : passing_, tail.place);
  tail.is_landmark = true;
}

void WindowManager::drop(uint64_t step) {
  const auto node = tails_.extract(step);
  const Tail& tail = node.mapped();
  (tail.is_landmark ? landmarks_ : passing_).erase(tail.place);
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : tail.pools[i]) pools_[i].let_go(page);
  }
}

}  // namespace farspan
