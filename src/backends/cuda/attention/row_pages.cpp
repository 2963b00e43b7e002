#include "backends/cuda/attention/row_pages.h"

#include <algorithm>

#include "backends/cuda/attention/row_page_args.h"
#include "backends/cuda/rows/row_views.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {
namespace {

// The part's channels are those of `floats` from `first` on.
PagePart page_part(const Channels& channels, const Tensor& floats, int64_t first) {
  if (channels.width() == 0) return {};
  const AnyChannels stored = any_view_of(channels);
  const DType dtype = channels.codes.dtype;
  const int64_t span = channels.scales ? std::min(kLanes * channels.group(), channels.width())
                                       : int64_t{4} * kSpanWords / size_of(dtype) * values_per_element(dtype);
  return {.stored = stored,
          .floats = rows_of<float>(floats.slice(2, first, first + stored.width)),
          .span = static_cast<int>(span),
          .spans = static_cast<int>(ceil_div(stored.width, span))};
}

// `values` is optional.
RowPageArgs row_page_args(const RowPages& pages, const Sequences& sequences, const Tensor& rows,
                          const Tensor& keys, const Tensor& values) {
  RowPageArgs args{
      .page_rows = static_cast<int>(pages.page_rows()),
      .sequences = view_of(sequences),
      .rows = rows.at<int32_t>(),
      .tokens = extent_of(keys, 0),
      .heads = extent_of(keys, 1),
      .parts = {page_part(pages.key, keys, 0), page_part(pages.key_rope, keys, pages.key.width()),
                values ? page_part(pages.value, values, 0) : PagePart{}}};
  for (const PagePart& part : args.parts) args.spans += part.spans;
  require(keys.shape[1] * args.spans <= RowPageArgs::kMaxSpans,
          "CUDA moves a token's rows in at most {} pieces, but {} heads take {} each", RowPageArgs::kMaxSpans,
          keys.shape[1], args.spans);
  return args;
}

}  // namespace

void write_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                const Tensor& values, Stream stream) {
  if (keys.shape.elements() == 0) return;
  require(values || !pages.value, "write_rows: the pages hold values, but none were given");
  launch_write_rows(row_page_args(pages, sequences, rows, keys, values), stream);
}

void read_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
               Stream stream) {
  if (keys.shape.elements() > 0) launch_read_rows(row_page_args(pages, sequences, rows, keys, {}), stream);
}

}  // namespace farspan::cuda
