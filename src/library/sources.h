#pragma once

// Checks a caller's lengths, block tables and indices, and turns them into sources that the kernels may read
// without any check.

#include <cstdint>
#include <string_view>

#include "core/function_ref.h"
#include "farspan/kernels.h"
#include "library/call.h"
#include "ops/attention.h"

namespace farspan::library {

// A caller's pages with their table, and the names of those two arguments.
struct NamedPages {
  std::string_view name;
  RowPages pages;
  std::string_view table_name;
  Tensor table;
};

struct RowRange {
  int64_t begin = 0;
  int64_t end = 0;
};

// A batch whose lengths have been checked. Its sources lie on the host, except for indices that were given on
// the GPU.
class CheckedBatch {
 public:
  // `tokens_name` is the argument that has `tokens` rows.
  CheckedBatch(const Call& call, const PagedBatch& batch, std::string_view tokens_name, int64_t tokens);

  int64_t sequences() const { return seq_lens_.shape[0]; }
  int64_t length(int64_t sequence) const { return *seq_lens_.at<int32_t>(sequence); }

  // A row stands for `ratio` tokens. `range_of(sequence, position)` must not decrease with the position, and
  // leaves no gap between two of them.
  Source ranges(const NamedPages& pages, FunctionRef<RowRange(int64_t, int64_t)> range_of,
                int64_t ratio = 1) const;
  Source lists(const NamedPages& pages, const Tensor& indices, int64_t ratio) const;
  // Takes the index lists if there are any, or else all rows that a query's position has completed.
  Source causal(const NamedPages& pages, const Tensor& indices, int64_t ratio) const;

 private:
  Source without_keys(const NamedPages& pages, int64_t ratio) const;
  void check_entry(const NamedPages& pages, const Tensor& table, int64_t sequence, int64_t entry) const;
  bool gpu_finds_fault(Source source, int64_t ratio) const;

  const Call& call_;
  Tensor seq_lens_;
  Tensor query_starts_;
  int64_t tokens_;
  int64_t longest_ = 0;
};

// These take the part for tokens [begin, end). The sequences stay on the host, and the source is handed to
// the back end.
Sequences part_of(const Call& call, const Sequences& sequences, int64_t begin, int64_t end);
Source part_of(const Call& call, const Source& source, int64_t begin, int64_t end);

}  // namespace farspan::library
