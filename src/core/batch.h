#pragma once

#include <cstdint>
#include <vector>

namespace farspan {

using PageId = int32_t;

// One step's work, as plain integers. The T new tokens of S sequences are packed on one axis.
struct Batch {
  std::vector<int32_t> tokens;     // [T]
  std::vector<int32_t> positions;  // [T], consecutive within a sequence
  std::vector<int32_t>
      query_starts;                 // [S + 1]: sequence s owns tokens [query_starts[s], query_starts[s + 1])
  std::vector<PageId> block_table;  // [S, table_width], padded with -1
  int64_t table_width = 0;
};

}  // namespace farspan
