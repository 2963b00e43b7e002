// write_rows and gather, which move rows into a paged KV cache and out of it.

#include <algorithm>
#include <array>

#include "core/error.h"
#include "library/arguments.h"
#include "library/functions.h"
#include "library/sources.h"

namespace farspan::library {
namespace {

// Checks the rows, and returns them as [N, heads, D].
Tensor checked_rows(std::string_view name, const Tensor& rows, const RowPages& pages, int64_t count) {
  const int64_t heads = pages.key.codes.shape[2];
  if (heads == 1 && rows.rank() != 3) {
    check_floats(name, rows, "[T, D]", {count, pages.value_width});
    return with_axis(rows, 1);
  }
  check_floats(name, rows, "[T, heads, D]", {count, heads, pages.value_width});
  return rows;
}

}  // namespace

void write_rows(const Call& call, const PagedRows& pages, const PagedBatch& batch, const Tensor& rows) {
  const RowPages stored = row_pages("pages", pages);
  for (const Tensor& part : {stored.key.codes, stored.key.scales, stored.key_rope.codes})
    check_writable("pages", part);
  const Tensor given = checked_rows("rows", rows, stored, kAnySize);
  call.check_device("pages", pages);
  call.check_device("rows", rows);
  const Source source =
      CheckedBatch(call, batch, "rows", given.shape[0])
          .ranges({"pages", stored, "block_table", batch.block_table}, [](int64_t, int64_t row) {
            return RowRange{row, row + 1};
          });
  call.for_each_chunk(given.shape[0], given.shape[1] * given.shape[2], [&](int64_t begin, int64_t end) {
    Sequences sequences = part_of(call, source.sequences, begin, end);
    Tensor row_ids = call.host_memory.tensor({end - begin}, DType::i32);
    for (int64_t t = begin; t < end; ++t)
      *row_ids.at<int32_t>(t - begin) = *source.ranges.at<int32_t>(t, 1) - 1;
    call.to_device({&sequences.query_starts, &sequences.block_table, &row_ids});
    call.backend.write_rows(stored, sequences, row_ids, call.as_float32(given.slice(0, begin, end)), {});
  });
}

void gather(const Call& call, const PagedRows& pages, const Tensor& block_table, const Tensor& indices,
            const Tensor& out) {
  const RowPages stored = row_pages("pages", pages);
  check_shape("block_table", block_table, "[n]", {kAnySize});
  check_shape("indices", indices, "[N]", {kAnySize});
  const int64_t count = indices.shape[0];
  const Tensor wanted = checked_rows("out", out, stored, count);
  check_writable("out", out);
  call.check_device("pages", pages);
  call.check_device("out", out);

  // One query, whose sequence has as many rows as its table has room for.
  const std::array<int64_t, 2> lengths{std::min(block_table.shape[0] * stored.page_rows(), int64_t{1} << 30),
                                       1};
  const PagedBatch batch{with_axis(block_table, 0), Tensor::dense(lengths.data(), DType::i64, {1}),
                         Tensor::dense(&lengths[1], DType::i64, {1})};
  const Source source =
      CheckedBatch(call, batch, "indices", 1)
          .lists({"pages", stored, "block_table", batch.block_table}, with_axis(indices, 0), 1);
  call.for_each_chunk(count, wanted.shape[1] * wanted.shape[2], [&](int64_t begin, int64_t end) {
    const std::array<int32_t, 2> starts{0, static_cast<int32_t>(end - begin)};
    const Tensor part = wanted.slice(0, begin, end);
    const Tensor wide = call.memory.tensor(part.shape);
    Sequences sequences{Tensor::dense(starts.data(), DType::i32, {2}), source.sequences.block_table};
    Tensor row_ids = source.indices[0].slice(0, begin, end);
    call.to_device({&sequences.query_starts, &sequences.block_table, &row_ids});
    call.backend.read_rows(stored, sequences, row_ids, wide);
    call.backend.convert(wide, part);
  });
}

}  // namespace farspan::library
