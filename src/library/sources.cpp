#include "library/sources.h"

#include <algorithm>

#include "core/error.h"
#include "library/arguments.h"
#include "ops/host_backend.h"

namespace farspan::library {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;

void check_entry(const NamedPages& named, const Tensor& table, int64_t sequence, int64_t entry) {
  if (entry >= table.shape[1]) {
    refuse("{}: sequence {} needs {} pages of {} rows, but the table has {} columns", named.table_name,
           sequence, entry + 1, named.pages.page_rows(), table.shape[1]);
  }
  const int64_t pages = named.pages.key.codes.shape[0];
  if (const int32_t page = *table.at<int32_t>(sequence, entry); page < 0 || page >= pages) {
    refuse("{}[{}, {}]: expected one of the {} pages of {}, got {}", named.table_name, sequence, entry, pages,
           named.name, integer_at(named.table, sequence, entry));
  }
}

}  // namespace

CheckedBatch::CheckedBatch(const PagedBatch& batch, std::string_view tokens_name, int64_t tokens,
                           Arena& memory)
    : memory_(memory), tokens_(tokens) {
  check_shape("seq_lens", batch.seq_lens, "[S]", {kAnyExtent});
  check_shape("query_lens", batch.query_lens, "[len(seq_lens)]", batch.seq_lens.shape);
  require(tokens <= kMostTokens, "{}: expected at most 2^30 tokens, got {}", tokens_name, tokens);
  seq_lens_ = as_int32("seq_lens", batch.seq_lens, memory);
  const Tensor query_lens = as_int32("query_lens", batch.query_lens, memory);
  query_starts_ = memory.tensor({sequences() + 1}, DType::i32);
  int64_t total = *query_starts_.at<int32_t>() = 0;
  for (int64_t s = 0; s < sequences(); ++s) {
    const int64_t queries = *query_lens.at<int32_t>(s);
    require(length(s) >= 0 && length(s) <= kMostTokens, "seq_lens[{}]: expected 0 to 2^30, got {}", s,
            integer_at(batch.seq_lens, 0, s));
    // A sequence of no tokens is a slot of a padded batch, whose queries see nothing.
    require(queries >= 0 && (queries <= length(s) || length(s) == 0),
            "query_lens[{}]: expected 0 to seq_lens[{}] = {}, got {}", s, s, length(s),
            integer_at(batch.query_lens, 0, s));
    total += queries;
    *query_starts_.at<int32_t>(s + 1) = static_cast<int32_t>(std::min(total, kMostTokens));
  }
  require(total == tokens, "query_lens: expected a sum of {}, the length of {}, got {}", tokens, tokens_name,
          total);
}

Source CheckedBatch::without_keys(const NamedPages& pages) const {
  check_shape(pages.table_name, pages.table, "[S, n]", {sequences(), kAnyExtent});
  return {pages.pages, {query_starts_, as_int32(pages.table_name, pages.table, memory_)}};
}

Source CheckedBatch::ranges(const NamedPages& pages, FunctionRef<RowRange(int64_t, int64_t)> range_of) const {
  Source source = without_keys(pages);
  source.ranges = memory_.tensor({tokens_, 2}, DType::i32);
  const int64_t page_rows = pages.pages.page_rows();
  for (int64_t s = 0; s < sequences(); ++s) {
    const int64_t end = *query_starts_.at<int32_t>(s + 1);
    int64_t unchecked = 0;
    for (int64_t t = *query_starts_.at<int32_t>(s); t < end; ++t) {
      RowRange range = length(s) > 0 ? range_of(s, length(s) - (end - t)) : RowRange{};
      if (range.begin >= range.end) range = {};
      *source.ranges.at<int32_t>(t, 0) = static_cast<int32_t>(range.begin);
      *source.ranges.at<int32_t>(t, 1) = static_cast<int32_t>(range.end);
      for (unchecked = std::max(unchecked, range.begin / page_rows); unchecked * page_rows < range.end;) {
        check_entry(pages, source.sequences.block_table, s, unchecked++);
      }
    }
  }
  return source;
}

Source CheckedBatch::lists(const NamedPages& pages, const Tensor& indices, int64_t ratio) const {
  Tensor given = indices;
  if (indices.rank() == 3 && indices.shape[1] == 1) {
    given = {indices.data,
             indices.dtype,
             {indices.shape[0], indices.shape[2]},
             {indices.strides[0], indices.strides[2]}};
  }
  check_shape("indices", given, "[T, K]", {tokens_, kAnyExtent});
  require(given.shape[1] <= kMostTokens, "indices: expected lists of at most 2^30, got {}", given.shape[1]);
  Source source = without_keys(pages);
  source.indices = as_int32("indices", given, memory_);

  const Tensor& table = source.sequences.block_table;
  const auto page_rows = static_cast<uint32_t>(pages.pages.page_rows());
  const auto page_count = static_cast<uint32_t>(pages.pages.key.codes.shape[0]);
  const int64_t columns = table.shape[1];
  for_each_token(source.sequences, [&](int64_t s, int64_t t) {
    const int64_t rows = length(s) / ratio;
    const auto* entries = table.at<uint32_t>(s);
    const std::span list(source.indices.at<int32_t>(t), given.shape[1]);
    for (const int32_t& row : list) {
      if (row == -1) continue;
      if (row < 0 || row >= rows) {
        refuse("indices[{}, {}]: expected -1 or one of the {} rows of sequence {}, got {}", t,
               &row - list.data(), rows, s, integer_at(given, t, &row - list.data()));
      }
      const uint32_t entry = static_cast<uint32_t>(row) / page_rows;
      if (entry >= columns || entries[entry] >= page_count) check_entry(pages, table, s, entry);
    }
  });
  return source;
}

Source CheckedBatch::causal(const NamedPages& pages, const Tensor& indices, int64_t ratio) const {
  require(ratio >= 1, "ratio: expected at least 1, got {}", ratio);
  if (indices) return lists(pages, indices, ratio);
  return ranges(pages, [&](int64_t, int64_t position) { return RowRange{0, (position + 1) / ratio}; });
}

Source part_of(const Source& source, int64_t begin, int64_t end, Arena& memory) {
  const std::span starts(source.sequences.query_starts.at<int32_t>(), source.sequences.query_starts.shape[0]);
  const int64_t first = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
  const int64_t last = std::ranges::lower_bound(starts, end) - starts.begin();

  Source part = source;
  part.sequences = {memory.tensor({last - first + 1}, DType::i32),
                    source.sequences.block_table.slice(0, first, last)};
  for (int64_t s = first; s <= last; ++s) {
    *part.sequences.query_starts.at<int32_t>(s - first) =
        static_cast<int32_t>(std::clamp<int64_t>(starts[s], begin, end) - begin);
  }
  Tensor& keys = source.indices ? part.indices : part.ranges;
  keys = keys.slice(0, begin, end);
  return part;
}

}  // namespace farspan::library
