#pragma once

// The attention contract: `attend` folds a source into a partial result, `finish` turns that into the output.

#include <cstdint>
#include <span>

#include "farspan/tensor.h"
#include "ops/pages.h"

namespace farspan {

// Keys fall into segments by absolute position, or by order among the used entries of an index list. Each is
// reduced from empty, and segments are folded left to right, so a source may be cut at any multiple of this
// without changing a bit.
constexpr int64_t kSegmentKeys = 1024;

// Which of the T packed tokens belong to which of S sequences, and where each sequence's rows are.
struct Sequences {
  Tensor query_starts;  // i32 [S + 1]
  Tensor block_table;   // i32 [S, n]; entries that no query needs are never read
};

// Paged rows, and those of its own sequence that each query sees: a range or a list.
struct Source {
  Pages pages;
  Sequences sequences;
  Tensor ranges{};   // i32 [T, 2]: rows [begin, end); those between two ranges of a sequence exist too
  Tensor indices{};  // i32 [T, K], for RowPages: rows in any order, maybe repeated; a negative one is unused
  bool exact = false;  // RowPages are then read without rounding, whatever the back end's precision
  // On a device only: the table and the ranges count from this row, a multiple of kSegmentKeys.
  int64_t first_row = 0;
  // If there are any, only these query heads' results will be read, so a back end may skip the others.
  std::span<const int32_t> wanted_heads{};
};

// A softmax in progress, unnormalised. With s the scaled scores times log2(e):
struct Partial {
  Tensor max;     // f32 [T, H]      the largest s; minus infinity while empty
  Tensor sum;     // f32 [T, H]      sum of 2^(s - max)
  Tensor values;  // f32 [T, H, Dv]  sum of 2^(s - max) * value; may hold anything while empty

  Partial slice(int64_t begin, int64_t end) const {
    return {max.slice(0, begin, end), sum.slice(0, begin, end), values.slice(0, begin, end)};
  }
};

// The k best rows so far for each query.
struct TopK {
  Tensor scores;  // f32 [T, k]
  Tensor rows;    // i32 [T, k], ascending, then -1
  // Optional f32 [T], raised to a bound on how far any score offered lies from that of an exact source.
  Tensor errors{};

  TopK slice(int64_t begin, int64_t end) const {
    return {scores.slice(0, begin, end), rows.slice(0, begin, end),
            errors ? errors.slice(0, begin, end) : errors};
  }
};

}  // namespace farspan
