#pragma once

// For testing the ledger and the scheduler without a model.

#include <rapidcheck.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/ledger.h"

namespace farspan {

// From `least` to `most`, within a property.
inline int64_t pick(int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

// Runs of 16 equal tokens out of two, so that sequences often share a prefix, or a run after different ones.
inline std::vector<int32_t> pick_tokens(int64_t length) {
  const int64_t first_change = pick(0, length / 16);
  const int64_t pattern = pick(0, 3);
  std::vector<int32_t> tokens(length);
  for (int64_t run = first_change, i = run * 16; i < length; run = ++i / 16) {
    tokens[i] = static_cast<int32_t>(pattern >> ((run - first_change) % 3) & 1);
  }
  return tokens;
}

// Stands in for the Store. Like a key, a row depends on every token up to its own.
class SimulatedPages {
 public:
  explicit SimulatedPages(const LedgerOptions& size)
      : page_tokens_(size.page_tokens), pages_(size.pages, std::vector<uint64_t>(size.page_tokens)) {}

  void copy(std::span<const PageCopy> copies) {
    for (const auto [from, to] : copies) pages_.at(to) = pages_.at(from);
  }
  // The rows of `tokens` from `begin` on.
  void write(std::span<const PageId> table, std::span<const int32_t> tokens, int64_t begin) {
    uint64_t value = 1;
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      value = next(value, tokens[i]);
      if (i >= begin) row(table, i) = value;
    }
  }
  // Leaves rows [begin, end) as a step may that was abandoned halfway.
  void spoil(std::span<const PageId> table, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) row(table, i) = 0;
  }
  bool holds(std::span<const PageId> table, std::span<const int32_t> tokens) {
    uint64_t value = 1;
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      value = next(value, tokens[i]);
      if (row(table, i) != value) return false;
    }
    return true;
  }

 private:
  static uint64_t next(uint64_t value, int32_t token) {
    return ((value ^ (value >> 29)) + token + 1) * 0x9E3779B97F4A7C15;
  }
  uint64_t& row(std::span<const PageId> table, int64_t position) {
    return pages_.at(table[position / page_tokens_])[position % page_tokens_];
  }

  int64_t page_tokens_;
  std::vector<std::vector<uint64_t>> pages_;
};

// Runs of `length` equal tokens, one for each of `values`.
inline std::vector<int32_t> runs(std::initializer_list<int32_t> values, int64_t length) {
  std::vector<int32_t> tokens;
  for (const int32_t value : values) tokens.insert(tokens.end(), length, value);
  return tokens;
}

}  // namespace farspan
