#include "backends/cuda/device/channel_views.h"

#include <bit>

#include "core/dtype.h"
#include "core/error.h"
#include "ops/pages.h"

namespace farspan::cuda {
namespace {

PagedBytes paged_bytes(const Tensor& x) {
  const auto stride = [&](int axis) { return x.shape[axis] > 1 ? x.strides[axis] * size_of(x.dtype) : 0; };
  return {x.at<char>(), stride(0), stride(1), stride(2)};
}

int row_alignment(const PagedBytes& rows, DType dtype) {
  const uint64_t all =
      reinterpret_cast<uintptr_t>(rows.data) | rows.page_stride | rows.slot_stride | rows.head_stride | 16;
  const int alignment = 1 << std::countr_zero(all);
  require(alignment >= size_of(dtype), "CUDA needs pages of {} at a multiple of {} bytes", name_of(dtype),
          size_of(dtype));
  return alignment;
}

}  // namespace

Number number_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return Number::f32;
    case DType::f16:
      return Number::f16;
    case DType::bf16:
      return Number::bf16;
    case DType::e4m3:
      return Number::e4m3;
    case DType::e2m1x2:
      return Number::e2m1;
    case DType::e8m0:
      return Number::e8m0;
    default:
      refuse("CUDA reads rows of floating-point formats only, got {}", name_of(dtype));
  }
}

AnyChannels any_view_of(const Channels& channels) {
  if (!channels) return {};
  require(channels.width() <= 1 << 24, "CUDA takes rows of at most 2^24 channels, got {}", channels.width());
  AnyChannels view{.codes = paged_bytes(channels.codes),
                   .scales = {},
                   .code = number_of(channels.codes.dtype),
                   .exact_scaling = channels.scaling == Scaling::exact,
                   .width = static_cast<int>(channels.width()),
                   .group = static_cast<int>(channels.group())};
  view.code_alignment = row_alignment(view.codes, channels.codes.dtype);
  if (!channels.scales) return view;
  view.scales = paged_bytes(channels.scales);
  view.scale = number_of(channels.scales.dtype);
  view.groups = static_cast<int>(channels.scales.shape[3]);
  view.scale_alignment = row_alignment(view.scales, channels.scales.dtype);
  return view;
}

}  // namespace farspan::cuda
