#include "backends/cuda/rows/integers.h"

#include "backends/cuda/device/tensor_views.h"
#include "backends/cuda/rows/integer_args.h"

namespace farspan::cuda {

void copy_integers(const Tensor& x, const Tensor& out, Stream stream) {
  if (out.shape.elements() == 0) return;
  launch_copy_integers({.from = x.data,
                        .wide = x.dtype == DType::i64,
                        .row_stride = x.strides[0],
                        .column_stride = x.strides[1],
                        .rows = x.shape[0],
                        .columns = x.shape[1],
                        .out = rows_of<int32_t>(out),
                        .out_columns = out.shape[1]},
                       stream);
}

void check_lists(const Source& source, const Tensor& rows, const Tensor& fault, Stream stream) {
  if (source.indices.shape.elements() == 0) return;
  const auto& pages = std::get<RowPages>(source.pages);
  launch_check_lists({.indices = rows_of<const int32_t>(source.indices),
                      .tokens = static_cast<int>(source.indices.shape[0]),
                      .width = static_cast<int>(source.indices.shape[1]),
                      .sequences = view_of(source.sequences),
                      .rows = rows.at<int32_t>(),
                      .table_columns = static_cast<uint32_t>(source.sequences.block_table.shape[1]),
                      .page_rows = static_cast<uint32_t>(pages.page_rows()),
                      .pages = static_cast<uint32_t>(pages.key.codes.shape[0]),
                      .fault = fault.at<int32_t>()},
                     stream);
}

}  // namespace farspan::cuda
