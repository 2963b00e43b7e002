#pragma once

// The attention contract: `attend` folds a source into a partial result, `finish` turns that into the output.

#include <cstddef>
#include <cstdint>

#include "core/track.h"
#include "farspan/tensor.h"

namespace farspan {

// Keys fall into segments by absolute position. Each is reduced from empty, and segments are folded left to
// right, so a source may be cut at any multiple of this without changing a bit.
constexpr int64_t kSegmentKeys = 1024;

// The pages of one track, in the layout of the back end that writes and reads them.
struct TrackPages {
  TrackSpec spec;
  std::byte* data = nullptr;
  int64_t page_rows = 0;   // a power of two, at least 16
  int64_t page_bytes = 0;  // Backend::page_bytes(spec, page_rows)
};

// Which of the T packed tokens belong to which of S sequences, and where each sequence's rows are.
struct Sequences {
  Tensor query_starts;  // i32 [S + 1]
  Tensor block_table;   // i32 [S, n]; entries that no query needs are never read
};

// Paged rows, and those of its own sequence that each query sees.
struct Source {
  TrackPages pages;
  Sequences sequences;
  Tensor ranges;  // i32 [T, 2]: rows [begin, end)
};

// A softmax in progress, unnormalised. With s the scaled scores times log2(e):
struct Partial {
  Tensor max;     // f32 [T, H]      the largest s; minus infinity while empty
  Tensor sum;     // f32 [T, H]      sum of 2^(s - max)
  Tensor values;  // f32 [T, H, Dv]  sum of 2^(s - max) * value; may hold anything while empty
};

}  // namespace farspan
