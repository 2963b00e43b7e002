#include "library/sources.h"

#include <algorithm>

#include "core/error.h"
#include "core/integers.h"
#include "library/arguments.h"
#include "ops/host_backend.h"

namespace farspan::library {
namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 30;

}  // namespace

CheckedBatch::CheckedBatch(const Call& call, const PagedBatch& batch, std::string_view tokens_name,
                           int64_t tokens)
    : call_(call), tokens_(tokens) {
  check_shape("seq_lens", batch.seq_lens, "[S]", {kAnySize});
  check_shape("query_lens", batch.query_lens, "[len(seq_lens)]", batch.seq_lens.shape);
  require(tokens <= kMaxTokens, "{}: expected at most 2^30 tokens, got {}", tokens_name, tokens);
  seq_lens_ = call.read_int32("seq_lens", batch.seq_lens);
  const Tensor query_lens = call.read_int32("query_lens", batch.query_lens);
  query_starts_ = call.host_memory.tensor({sequences() + 1}, DType::i32);
  int64_t total = *query_starts_.at<int32_t>() = 0;
  for (int64_t s = 0; s < sequences(); ++s) {
    const int64_t queries = *query_lens.at<int32_t>(s);
    if (length(s) < 0 || length(s) > kMaxTokens) {
      refuse("seq_lens[{}]: expected 0 to 2^30, got {}", s, call.integer_at(batch.seq_lens, 0, s));
    }
    // A sequence of no tokens is a slot of a padded batch, whose queries see nothing.
    if (queries < 0 || (queries > length(s) && length(s) > 0)) {
      refuse("query_lens[{}]: expected 0 to seq_lens[{}] = {}, got {}", s, s, length(s),
             call.integer_at(batch.query_lens, 0, s));
    }
    longest_ = std::max(longest_, length(s));
    total += queries;
    *query_starts_.at<int32_t>(s + 1) = static_cast<int32_t>(std::min(total, kMaxTokens));
  }
  require(total == tokens, "query_lens: expected a sum of {}, the length of {}, got {}", tokens, tokens_name,
          total);
}

Source CheckedBatch::without_keys(const NamedPages& pages, int64_t ratio) const {
  check_shape(pages.table_name, pages.table, "[S, n]", {sequences(), kAnySize});
  // Callers size their tables for the longest context, and a GPU's launches follow a table's width.
  const int64_t columns = std::min(pages.table.shape[1], ceil_div(longest_ / ratio, pages.pages.page_rows()));
  return {pages.pages, {query_starts_, call_.read_int32(pages.table_name, pages.table.slice(1, 0, columns))}};
}

void CheckedBatch::check_entry(const NamedPages& pages, const Tensor& table, int64_t sequence,
                               int64_t entry) const {
  if (entry >= table.shape[1]) {
    refuse("{}: sequence {} needs {} pages of {} rows, but the table has {} columns", pages.table_name,
           sequence, entry + 1, pages.pages.page_rows(), table.shape[1]);
  }
  const int64_t count = pages.pages.key.codes.shape[0];
  if (const int32_t page = *table.at<int32_t>(sequence, entry); page < 0 || page >= count) {
    refuse("{}[{}, {}]: expected one of the {} pages of {}, got {}", pages.table_name, sequence, entry, count,
           pages.name, call_.integer_at(pages.table, sequence, entry));
  }
}

bool CheckedBatch::gpu_finds_fault(Source source, int64_t ratio) const {
  const Arena::Scope scope(call_.memory);
  Tensor rows = call_.host_memory.tensor({sequences()}, DType::i32);
  for (int64_t s = 0; s < sequences(); ++s) *rows.at<int32_t>(s) = static_cast<int32_t>(length(s) / ratio);
  int32_t found = 0;
  Tensor fault = Tensor::dense(&found, DType::i32, {1});
  call_.to_device({&source.sequences.query_starts, &source.sequences.block_table, &rows, &fault});
  call_.cuda->check_lists(source, rows, fault);
  call_.backend.device()->download(&found, fault.data, sizeof found);
  return found != 0;
}

Source CheckedBatch::ranges(const NamedPages& pages, FunctionRef<RowRange(int64_t, int64_t)> range_of,
                            int64_t ratio) const {
  Source source = without_keys(pages, ratio);
  source.ranges = call_.host_memory.tensor({tokens_, 2}, DType::i32);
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
  check_shape("indices", given, "[T, K]", {tokens_, kAnySize});
  require(given.shape[1] <= kMaxTokens, "indices: expected lists of at most 2^30, got {}", given.shape[1]);
  Source source = without_keys(pages, ratio);
  source.indices = call_.as_int32("indices", given);
  if (call_.is_on_gpu("indices", source.indices)) {
    if (!gpu_finds_fault(source, ratio)) return source;
    source.indices = call_.read_int32("indices", source.indices);  // the host's check words the error
  }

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
               &row - list.data(), rows, s, call_.integer_at(given, t, &row - list.data()));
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
  return ranges(
      pages,
      [&](int64_t, int64_t position) {
        return RowRange{0, (position + 1) / ratio};
      },
      ratio);
}

Sequences part_of(const Call& call, const Sequences& sequences, int64_t begin, int64_t end) {
  const std::span starts(sequences.query_starts.at<int32_t>(), sequences.query_starts.shape[0]);
  const int64_t first = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
  const int64_t last = std::ranges::lower_bound(starts, end) - starts.begin();

  const Sequences part{call.host_memory.tensor({last - first + 1}, DType::i32),
                       sequences.block_table.slice(0, first, last)};
  for (int64_t s = first; s <= last; ++s) {
    *part.query_starts.at<int32_t>(s - first) =
        static_cast<int32_t>(std::clamp<int64_t>(starts[s], begin, end) - begin);
  }
  return part;
}

Source part_of(const Call& call, const Source& source, int64_t begin, int64_t end) {
  Source part = source;
  part.sequences = part_of(call, source.sequences, begin, end);
  Tensor& keys = source.indices ? part.indices : part.ranges;
  keys = keys.slice(0, begin, end);
  call.to_device({&part.sequences.query_starts, &part.sequences.block_table, &keys});
  return part;
}

}  // namespace farspan::library
