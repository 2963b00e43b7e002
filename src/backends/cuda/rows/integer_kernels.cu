#include "backends/cuda/device/warp_utils.h"
#include "backends/cuda/rows/integer_args.h"

namespace farspan::cuda {
namespace {

// A block takes a strip of columns, in every kGridRows-th row.
constexpr int kStripThreads = 128;
constexpr int kThreadColumns = 8;
constexpr int kStripColumns = kStripThreads * kThreadColumns;
constexpr int kGridRows = 65535;

Grid strips_of(int64_t rows, int64_t columns) {
  return {static_cast<int>((columns + kStripColumns - 1) / kStripColumns),
          static_cast<int>(rows < kGridRows ? rows : kGridRows)};
}

FARSPAN_DEVICE int64_t strip_column(int i) {
  return int64_t{block_index().x} * kStripColumns + i * kStripThreads + thread_index();
}

template <class Integer>
struct CopyIntegers {
  static constexpr int kThreads = kStripThreads;
  static constexpr int kSharedBytes = 0;
  IntegerCopyArgs args;

  FARSPAN_DEVICE void run() const {
    for (int64_t row = block_index().y; row < args.rows; row += kGridRows) {
      // All the loads start before a store, which might overlap them for all that the compiler knows.
      int64_t values[kThreadColumns];
      FARSPAN_UNROLL
      for (int i = 0; i < kThreadColumns; ++i) {
        const int64_t column = strip_column(i);
        const int64_t offset = row * args.row_stride + column * args.column_stride;
        values[i] = column < args.columns ? static_cast<const Integer*>(args.from)[offset] : -1;
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kThreadColumns; ++i) {
        const int64_t value = values[i];
        if (strip_column(i) >= args.out_columns) break;
        args.out.at(row)[strip_column(i)] =
            static_cast<int32_t>(value < INT32_MIN ? INT32_MIN : (value > INT32_MAX ? INT32_MAX : value));
      }
    }
  }
};

// Read as unsigned, a negative row or page is too large.
struct CheckLists {
  static constexpr int kThreads = kStripThreads;
  static constexpr int kSharedBytes = 0;
  ListCheckArgs args;

  FARSPAN_DEVICE void run() const {
    const SequencesView& sequences = args.sequences;
    bool valid = true;
    for (int token = block_index().y; token < args.tokens; token += kGridRows) {
      const int sequence =
          last_at_most(sequences.count, token, [&](int s) { return sequences.query_starts[s]; });
      const auto rows = static_cast<uint32_t>(args.rows[sequence]);
      FARSPAN_UNROLL
      for (int i = 0; i < kThreadColumns; ++i) {
        const int32_t row = strip_column(i) < args.width ? args.indices.at(token)[strip_column(i)] : -1;
        if (row == -1) continue;
        const uint32_t entry = static_cast<uint32_t>(row) / args.page_rows;
        valid &= static_cast<uint32_t>(row) < rows && entry < args.table_columns &&
                 static_cast<uint32_t>(sequences.block_table.at(sequence)[entry]) < args.pages;
      }
    }
    if (!valid) *args.fault = 1;
  }
};

}  // namespace

void launch_copy_integers(const IntegerCopyArgs& args, Stream stream) {
  const Grid grid = strips_of(args.rows, args.out_columns);
  args.wide ? launch(CopyIntegers<int64_t>{args}, grid, stream)
            : launch(CopyIntegers<int32_t>{args}, grid, stream);
}

void launch_check_lists(const ListCheckArgs& args, Stream stream) {
  launch(CheckLists{args}, strips_of(args.tokens, args.width), stream);
}

}  // namespace farspan::cuda
