// Rows into pages, and out of them.

#include <algorithm>
#include <array>

#include "core/error.h"
#include "library/arguments.h"
#include "library/call.h"
#include "library/sources.h"

namespace farspan {

using namespace library;

namespace {

// As [N, heads, D].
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

void Kernels::write_rows(const PagedRows& pages, const PagedBatch& batch, const Tensor& rows) {
  const Call call(*impl_);
  const RowPages stored = row_pages("pages", pages);
  for (const Tensor& part : {stored.key.codes, stored.key.scales, stored.key_tail.codes})
    check_writable("pages", part);
  const Tensor given = checked_rows("rows", rows, stored, kAnyExtent);
  const Source source =
      CheckedBatch(batch, "rows", given.shape[0], call.memory)
          .ranges({"pages", stored, "block_table", batch.block_table}, [](int64_t, int64_t row) {
            return RowRange{row, row + 1};
          });
  call.for_each_run(given.shape[0], given.shape[1] * given.shape[2], [&](int64_t begin, int64_t end) {
    const Source part = part_of(source, begin, end, call.memory);
    const Tensor places = call.memory.tensor({end - begin}, DType::i32);
    for (int64_t t = 0; t < end - begin; ++t) *places.at<int32_t>(t) = *part.ranges.at<int32_t>(t, 1) - 1;
    call.backend.write_rows(stored, part.sequences, places, call.widened(given.slice(0, begin, end)), {});
  });
}

void Kernels::gather(const PagedRows& pages, const Tensor& block_table, const Tensor& indices,
                     const Tensor& out) {
  const Call call(*impl_);
  const RowPages stored = row_pages("pages", pages);
  check_shape("block_table", block_table, "[n]", {kAnyExtent});
  check_shape("indices", indices, "[N]", {kAnyExtent});
  const int64_t count = indices.shape[0];
  const Tensor wanted = checked_rows("out", out, stored, count);
  check_writable("out", out);

  // One query, whose sequence has as many rows as its table has room for.
  const std::array<int64_t, 2> lengths{std::min(block_table.shape[0] * stored.page_rows(), int64_t{1} << 30),
                                       1};
  const PagedBatch batch{with_axis(block_table, 0), Tensor::dense(lengths.data(), DType::i64, {1}),
                         Tensor::dense(&lengths[1], DType::i64, {1})};
  const Source source =
      CheckedBatch(batch, "indices", 1, call.memory)
          .lists({"pages", stored, "block_table", batch.block_table}, with_axis(indices, 0), 1);
  call.for_each_run(count, wanted.shape[1] * wanted.shape[2], [&](int64_t begin, int64_t end) {
    const std::array<int32_t, 2> starts{0, static_cast<int32_t>(end - begin)};
    const Tensor part = wanted.slice(0, begin, end);
    const Tensor wide = call.memory.tensor(part.shape);
    call.backend.read_rows(stored,
                           {Tensor::dense(starts.data(), DType::i32, {2}), source.sequences.block_table},
                           source.indices[0].slice(0, begin, end), wide);
    call.backend.convert(wide, part);
  });
}

}  // namespace farspan
