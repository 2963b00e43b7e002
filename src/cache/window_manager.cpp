#include "cache/window_manager.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

// A snapshot that is no landmark lives for so many reuse units, and twice as long for each factor of 2 in its
// unit's index.
constexpr int64_t kMinLifetime = 4;

}  // namespace

int64_t window_page_rows(const Window& window) {
  return std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(window.unit + window.back) / 2)),
      window.min_page_rows, 16);
}

int64_t window_pages(const Window& window, const WindowLoad& load, int64_t reuse_tokens) {
  const int64_t rows = window_page_rows(window);
  const int64_t at_rest = ceil_div(window.unit - 1 + window.back, rows) + 1;
  const int64_t snapshot = ceil_div(window.back, rows);
  int64_t in_step = ceil_div(load.step_tokens, rows) + load.sequences;
  if (window.pooled) {
    const int64_t new_snapshots = load.snapshots == 0 ? 0 : load.step_tokens / reuse_tokens + load.sequences;
    in_step =
        std::min(in_step, load.sequences * (at_rest + ceil_div(kMaxDrafts, rows)) + new_snapshots * snapshot);
  }
  return load.sequences * at_rest + in_step + load.snapshots * snapshot;
}

void WindowManager::Pool::map_rows(WindowPages& pages, int64_t begin, int64_t end) {
  for (int64_t index = begin / page_rows; begin < end && index * page_rows < end; ++index) {
    if (pages.contains(index)) continue;
    if (free.empty()) {
      FARSPAN_INVARIANT(std::ssize(ref_counts) < capacity);
      free.push_back(static_cast<PageId>(ref_counts.size()));
      ref_counts.push_back(0);
    }
    ref_counts[free.back()] = 1;
    pages.emplace(index, free.back());
    free.pop_back();
  }
}

void WindowManager::Pool::unref(PageId page) {
  if (--ref_counts[page] == 0) free.push_back(page);
}

WindowManager::WindowManager(std::span<const Window> windows, const WindowLoad& load, int64_t reuse_tokens)
    : max_snapshots_(load.snapshots), reuse_tokens_(reuse_tokens) {
  for (const Window& window : windows) {
    pools_.push_back({window, window_page_rows(window), window_pages(window, load, reuse_tokens)});
  }
}

bool WindowManager::restore(uint64_t serial, int64_t position,
                            FunctionRef<bool(std::span<const WindowPages>)> fill) {
  make_room_for_snapshot();
  Snapshot snapshot{.pools = std::vector<WindowPages>(pools_.size())};
  for (size_t i = 0; i < pools_.size(); ++i)
    pools_[i].map_rows(snapshot.pools[i], pools_[i].window.first_row(position), position);
  add_snapshot(serial, std::move(snapshot));
  if (!fill(this->snapshot(serial))) drop(serial);
  return has_snapshot(serial);
}

SequenceWindows WindowManager::resume(uint64_t serial, int64_t position) {
  SequenceWindows sequence;
  sequence.pools.resize(pools_.size());
  if (serial == 0) return sequence;
  make_landmark(serial);
  sequence.snapshots[position] = serial;
  sequence.pools = snapshots_.at(serial).pools;
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : sequence.pools[i]) ++pools_[i].ref_counts[page];
  }
  return sequence;
}

void WindowManager::extend(SequenceWindows& sequence, int64_t begin, int64_t certain, int64_t end) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    Pool& pool = pools_[i];
    const auto map_rows = [&](int64_t reader, int64_t last) {
      pool.map_rows(sequence.pools[i], std::max(begin, pool.window.first_row(reader)), last);
    };
    map_rows(pool.window.pooled ? certain : begin, end);
    for (int64_t position = round_up(begin + 1, reuse_tokens_); position < certain;
         position += reuse_tokens_) {
      if (is_wanted(sequence, position, certain)) map_rows(position, position);
    }
  }
}

void WindowManager::reach_unit_end(SequenceWindows& sequence, uint64_t serial, int64_t position,
                                   int64_t computed) {
  std::erase_if(sequence.snapshots, [&](const auto& snapshot) {
    if (is_wanted(sequence, snapshot.first, computed)) return false;
    if (has_snapshot(snapshot.second) && !snapshots_.at(snapshot.second).is_landmark) drop(snapshot.second);
    return true;
  });
  if (!is_wanted(sequence, position, computed) ||
      (!has_snapshot(serial) && !take_snapshot(sequence, serial, position)))
    return;
  sequence.snapshots[position] = serial;
  if (std::erase(sequence.landmarks, position) > 0) make_landmark(serial);
}

void WindowManager::slide(SequenceWindows& sequence, int64_t computed) {
  for (size_t i = 0; i < pools_.size(); ++i) {
    Pool& pool = pools_[i];
    const int64_t first = pool.window.first_row(computed);
    std::erase_if(sequence.pools[i], [&](const auto& held) {
      const bool is_read = std::max(first, held.first * pool.page_rows) <
                           std::min(computed, (held.first + 1) * pool.page_rows);
      if (!is_read) pool.unref(held.second);
      return !is_read;
    });
  }
}

// The next turn of a conversation, or the same request after preemption, starts where this one stopped.
void WindowManager::release(SequenceWindows& sequence) {
  if (!sequence.snapshots.empty() && has_snapshot(sequence.snapshots.rbegin()->second))
    make_landmark(sequence.snapshots.rbegin()->second);
  slide(sequence, 0);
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
      for (const auto& [index, page] : spans[row].sequence->pools[i]) {
        table.pages[row * table.width + index - table.first_rows[row] / pool.page_rows] = page;
      }
    }
  }
  return tables;
}

bool WindowManager::is_wanted(const SequenceWindows& sequence, int64_t position, int64_t computed) const {
  const int64_t lifetime = kMinLifetime << std::countr_zero(static_cast<uint64_t>(position / reuse_tokens_));
  return max_snapshots_ > 0 && ((computed - position) / reuse_tokens_ < lifetime ||
                                std::ranges::count(sequence.landmarks, position) > 0);
}

bool WindowManager::take_snapshot(const SequenceWindows& sequence, uint64_t serial, int64_t position) {
  Snapshot snapshot{.pools = std::vector<WindowPages>(pools_.size())};
  for (size_t i = 0; i < pools_.size(); ++i) {
    const int64_t rows = pools_[i].page_rows;
    for (int64_t index = pools_[i].window.first_row(position) / rows; index < position / rows; ++index) {
      const auto held = sequence.pools[i].find(index);
      if (held == sequence.pools[i].end()) return false;  // It became a landmark too late.
      snapshot.pools[i].insert(*held);
    }
  }
  make_room_for_snapshot();
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : snapshot.pools[i]) ++pools_[i].ref_counts[page];
  }
  add_snapshot(serial, std::move(snapshot));
  return true;
}

void WindowManager::make_room_for_snapshot() {
  if (std::ssize(snapshots_) == max_snapshots_)
    drop(2 * std::ssize(transient_) >= max_snapshots_ ? transient_.front() : landmarks_.front());
}

void WindowManager::add_snapshot(uint64_t serial, Snapshot snapshot) {
  snapshot.list_entry = transient_.insert(transient_.end(), serial);
  snapshots_.emplace(serial, std::move(snapshot));
}

void WindowManager::make_landmark(uint64_t serial) {
  Snapshot& snapshot = snapshots_.at(serial);
  landmarks_.splice(landmarks_.end(), snapshot.is_landmark ? landmarks_ : transient_, snapshot.list_entry);
  snapshot.is_landmark = true;
}

void WindowManager::drop(uint64_t serial) {
  const auto node = snapshots_.extract(serial);
  const Snapshot& snapshot = node.mapped();
  (snapshot.is_landmark ? landmarks_ : transient_).erase(snapshot.list_entry);
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const auto& [index, page] : snapshot.pools[i]) pools_[i].unref(page);
  }
}

}  // namespace farspan
