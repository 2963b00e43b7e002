#pragma once

#include <cstdint>
#include <vector>

#include "core/state.h"

namespace farspan {

using PageId = int32_t;
// Sequences share prefixes only if their salts are equal. A salt is 0, or has kSaltBit set.
using Salt = uint64_t;
constexpr Salt kSaltBit = Salt{1} << 63;

// The max draft tokens of speculative decoding that a sequence may verify in one step.
constexpr int64_t kMaxDrafts = 16;
// No drafter guesses more than so many, and a slot of recurrent state has room for no more.
constexpr int64_t kMaxProposedDrafts = 7;
// A sliding window's block table leaves out the start of a sequence in multiples of this, so that each row
// keeps its place within attention's segments and a compressor's groups.
constexpr int64_t kWindowAlignment = 1024;

// The block table of the tracks that keep one kind of sliding window.
struct WindowTable {
  std::vector<int32_t> first_rows;  // [S]: the position at which a sequence's pages begin
  std::vector<PageId> pages;        // [S, width]; -1 where no row is kept
  int64_t width = 0;
};

// One step's work, as plain integers. The T new tokens of S sequences are packed on one axis.
struct Batch {
  std::vector<int32_t> tokens;        // [T]
  std::vector<int32_t> positions;     // [T], consecutive within a sequence
  std::vector<int32_t> query_starts;  // [S + 1]: where each sequence's tokens begin
  std::vector<PageId> block_table;    // [S, table_width], padded with -1
  int64_t table_width = 0;
  std::vector<WindowTable> windows;  // one for each pool of window pages
  StateTable states{};               // empty for a model without recurrent state
};

}  // namespace farspan
