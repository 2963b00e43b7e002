#pragma once

// These helpers test the page manager and the scheduler without a model.

#include <rapidcheck.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/page_manager.h"

namespace farspan {

// Picks a number from `min` to `max`, within a property.
inline int64_t pick(int64_t min, int64_t max) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(min, max + 1));
}

// Returns groups of 16 equal tokens out of two, so that sequences often share a prefix, or a group after
// different ones.
inline std::vector<int32_t> pick_tokens(int64_t length) {
  const int64_t first_change = pick(0, length / 16);
  const int64_t pattern = pick(0, 3);
  std::vector<int32_t> tokens(length);
  for (int64_t run = first_change, i = run * 16; i < length; run = ++i / 16) {
    tokens[i] = static_cast<int32_t>(pattern >> ((run - first_change) % 3) & 1);
  }
  return tokens;
}

// Like a key, a row depends on every token up to its own.
inline std::vector<uint64_t> rows_of(std::span<const int32_t> tokens) {
  std::vector<uint64_t> rows(tokens.size());
  uint64_t value = 1;
  uint64_t* row = rows.data();
  for (const int32_t token : tokens)
    *row++ = value = ((value ^ (value >> 29)) + token + 1) * 0x9E3779B97F4A7C15;
  return rows;
}

// Stands in for the PageStore.
class SimulatedPages {
 public:
  explicit SimulatedPages(const PageManagerOptions& size)
      : page_tokens_(size.page_tokens), pages_(size.pages, std::vector<uint64_t>(size.page_tokens)) {}

  void copy(std::span<const PageCopy> copies) {
    for (const auto [from, to] : copies) pages_.at(to) = pages_.at(from);
  }
  void discard(std::span<const PageId> pages) {
    for (const PageId page : pages) std::ranges::fill(pages_.at(page), 0);
  }
  // Writes those of `rows` from `begin` on.
  void write(std::span<const PageId> table, std::span<const uint64_t> rows, int64_t begin) {
    for (int64_t i = begin; i < std::ssize(rows); ++i) row(table, i) = rows[i];
  }
  // Leaves rows [begin, end) as a step may that was abandoned halfway.
  void spoil(std::span<const PageId> table, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) row(table, i) = 0;
  }
  bool holds(std::span<const PageId> table, std::span<const uint64_t> rows) {
    for (int64_t first = 0; first < std::ssize(rows); first += page_tokens_) {
      const int64_t count = std::min(page_tokens_, std::ssize(rows) - first);
      if (!std::equal(&rows[first], &rows[first] + count, &row(table, first))) return false;
    }
    return true;
  }
  int64_t with_memory() const {
    return std::ssize(pages_) - std::ranges::count(pages_, std::vector<uint64_t>(page_tokens_));
  }

 private:
  uint64_t& row(std::span<const PageId> table, int64_t position) {
    return pages_.at(table[position / page_tokens_])[position % page_tokens_];
  }

  int64_t page_tokens_;
  std::vector<std::vector<uint64_t>> pages_;
};

// Stands in for the pools of windows. A sequence is known by its place in the batch.
class SimulatedWindows {
 public:
  explicit SimulatedWindows(const PageManagerOptions& size) : windows_(size.windows) {
    for (size_t pool = 0; pool < windows_.size(); ++pool)
      pools_.emplace_back(size.window_pages(pool) * window_page_rows(windows_[pool]));
  }

  // Writes those of `rows` from `begin` on that have a page.
  void write(const Batch& batch, size_t sequence, std::span<const uint64_t> rows, int64_t begin) {
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      for (int64_t i = begin; i < std::ssize(rows); ++i) {
        if (uint64_t* stored = row(batch, pool, sequence, i)) *stored = rows[i];
      }
    }
  }
  // Whether the tokens from `begin` on find all that they read.
  bool holds(const Batch& batch, size_t sequence, std::span<const uint64_t> rows, int64_t begin) {
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      const Window& window = windows_[pool];
      for (int64_t i = window.first_row(begin); i < (window.pooled ? begin : std::ssize(rows)); ++i) {
        const uint64_t* stored = row(batch, pool, sequence, i);
        if (stored == nullptr || *stored != rows[i]) return false;
      }
    }
    return true;
  }

 private:
  uint64_t* row(const Batch& batch, size_t pool, size_t sequence, int64_t position) {
    const WindowTable& table = batch.windows.at(pool);
    const int64_t page_rows = window_page_rows(windows_[pool]);
    const PageId page =
        table.pages.at(sequence * table.width + (position - table.first_rows[sequence]) / page_rows);
    return page < 0 ? nullptr : &pools_[pool].at(page * page_rows + position % page_rows);
  }

  std::vector<Window> windows_;
  std::vector<std::vector<uint64_t>> pools_;
};

// Stands in for the slots of recurrent state. A slot has the row of its last token, then those of its drafts.
class SimulatedStates {
 public:
  explicit SimulatedStates(const PageManagerOptions& size) : slots_(size.state.max_slots) {}

  void discard(std::span<const SlotId> slots) {
    for (const SlotId slot : slots) slots_.at(slot).clear();
  }
  // Writes the states of a sequence whose `rows` from `begin` on are new.
  void write(const Batch& batch, size_t sequence, std::span<const uint64_t> rows, int64_t begin) {
    if (slots_.empty()) return;
    const StateMove& move = batch.states.moves.at(sequence);
    slots_.at(move.to).assign(rows.end() - move.drafts - 1, rows.end());
    for (int64_t i = begin; i < std::ssize(rows); ++i) {
      const SlotId slot = batch.states.snapshots.at(batch.query_starts[sequence] + i - begin);
      if (slot >= 0) slots_.at(slot) = {rows[i]};
    }
  }
  // Whether the token at `begin` finds the state before it.
  bool holds(const Batch& batch, size_t sequence, std::span<const uint64_t> rows, int64_t begin) const {
    if (slots_.empty()) return true;
    const StateMove& move = batch.states.moves.at(sequence);
    if (move.from < 0) return begin == 0 && move.accepted == 0;
    const std::vector<uint64_t>& slot = slots_.at(move.from);
    return move.accepted < std::ssize(slot) && slot[move.accepted] == rows[begin - 1];
  }
  int64_t with_memory() const {
    return std::ssize(slots_) - std::ranges::count(slots_, std::vector<uint64_t>());
  }

 private:
  std::vector<std::vector<uint64_t>> slots_;
};

// Returns groups of `length` equal tokens, one for each of `values`.
inline std::vector<int32_t> repeated(std::initializer_list<int32_t> values, int64_t length) {
  std::vector<int32_t> tokens;
  for (const int32_t value : values) tokens.insert(tokens.end(), length, value);
  return tokens;
}

}  // namespace farspan
