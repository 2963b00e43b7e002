#include "backends/cuda/rows/mixing.h"

#include "backends/cuda/rows/row_args.h"
#include "backends/cuda/rows/row_views.h"
#include "core/dtype.h"
#include "core/error.h"

namespace farspan::cuda {
namespace {

static_assert(kMaxMixedStreams == kMaxStreams && kMaxPooledRows == 2 * kMaxRatio);

int checked_streams(int64_t streams) {
  require(streams <= kMaxStreams, "CUDA mixes at most {} streams, got {}", kMaxStreams, streams);
  return static_cast<int>(streams);
}

}  // namespace

void stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales, const StreamOptions& options,
                    const Tensor& out, Stream stream) {
  if (y.shape.elements() == 0) return;
  launch_stream_weights({.y = rows_of<const float>(y),
                         .base = base.at<float>(),
                         .scales = scales.at<float>(),
                         .out = rows_of<float>(out),
                         .tokens = extent_of(y, 0),
                         .streams = checked_streams(options.streams),
                         .reading_only = y.shape[1] == options.streams,
                         .rounds = static_cast<int>(options.rounds),
                         .eps = options.eps},
                        stream);
}

void mix(const Tensor& weights, const Tensor& x, const Tensor& out, Write write, Stream stream) {
  if (out.shape.elements() == 0) return;
  launch_mix({.weights = rows_of<const float>(weights),
              .x = rows_of<const float>(x),
              .out = rows_of<float>(out),
              .tokens = extent_of(x, 0),
              .inputs = checked_streams(x.shape[1]),
              .outputs = checked_streams(out.shape[1]),
              .width = extent_of(x, 2),
              .add = write == Write::add,
              .vectorized = is_vectorizable(x) && is_vectorizable(out)},
             stream);
}

void pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, const Tensor& out,
          Stream stream) {
  const auto& pages = std::get<RowPages>(earlier.pages);
  require(pages.key.codes.dtype == DType::f32, "CUDA pools rows of float32, got {}",
          name_of(pages.key.codes.dtype));
  require(biases.shape[0] <= kMaxRatio, "CUDA pools groups of at most {} rows, got {}", kMaxRatio,
          biases.shape[0]);
  if (out.shape.elements() == 0) return;
  launch_pool({.fresh = rows_of<const float>(fresh),
               .earlier = any_view_of(pages.key).codes,
               .page_rows = static_cast<int>(pages.page_rows()),
               .sequences = view_of(earlier.sequences),
               .ranges = rows_of<const int32_t>(earlier.ranges),
               .biases = rows_of<const float>(biases),
               .ratio = extent_of(biases, 0),
               .half = extent_of(biases, 1),
               .out = rows_of<float>(out),
               .tokens = extent_of(out, 0),
               .width = extent_of(out, 1)},
              stream);
}

}  // namespace farspan::cuda
