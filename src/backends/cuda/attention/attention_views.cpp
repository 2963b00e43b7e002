#include "backends/cuda/attention/attention_views.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {
namespace {

static_assert(kSegment == kSegmentKeys);

int chunks_in(int64_t width) { return static_cast<int>(ceil_div(width, kChunk)); }

RowPart row_part(const Channels& body, const Channels& rope) {
  return {any_view_of(body), any_view_of(rope), static_cast<int>(ceil_div(1 << 16, chunks_in(body.group())))};
}

bool is_chunk_aligned(const AnyChannels& channels) {
  return channels.group % kChunk == 0 && channels.code_alignment >= 4;
}

bool is_plain_half(const AnyChannels& channels) {
  return (channels.code == Number::f16 || channels.code == Number::bf16) && channels.groups == 0;
}

bool fits_a_tile(const RowPart& part) {
  const bool is_fp8 = part.body.code == Number::e4m3 && part.body.groups <= kMaxRowScales;
  return is_chunk_aligned(part.body) && (is_fp8 || is_plain_half(part.body)) &&
         (part.rope.width == 0 || (is_chunk_aligned(part.rope) && is_plain_half(part.rope)));
}

}  // namespace

PartialView view_of(const Partial& partial) {
  const Shape& shape = partial.values.shape;
  require(shape[1] < 1 << 16 && shape[0] * shape[1] < 1 << 30,
          "CUDA attention takes fewer than 2^16 heads and 2^30 queries at once, got {}", shape.str());
  return {rows_of<float>(partial.max), rows_of<float>(partial.sum), rows_of<float>(partial.values),
          static_cast<int>(shape[0]),  static_cast<int>(shape[1]),  static_cast<int>(shape[2])};
}

bool suits_tensor_cores(const TrackSpec& packed) {
  return std::max(packed.key_width, packed.value_width) <= kMaxSeparateWidth;
}

int64_t float16_row_bytes(const TrackSpec& spec) {
  return int64_t{16} * (chunks_in(spec.key_width) + chunks_in(spec.value_width));
}

int64_t float32_row_bytes(const TrackSpec& spec) {
  return (spec.key_width + spec.value_width) * size_of(DType::f32);
}

PackedView float16_view_of(const PackedPages& pages) {
  require((reinterpret_cast<uintptr_t>(pages.data) | pages.page_bytes) % 16 == 0,
          "CUDA attention needs packed pages at a multiple of 16 bytes");
  const Tensor& balance = pages.spec.key_balance;
  return {reinterpret_cast<char*>(pages.data),
          pages.page_bytes,
          std::countr_zero(static_cast<uint64_t>(pages.page_rows)),
          chunks_in(pages.spec.key_width),
          chunks_in(pages.spec.value_width),
          {balance.at<float>(), 0, balance.strides[0]}};
}

// PackedPages do not say how many there are.
RowPages float32_rows_of(const PackedPages& pages) {
  const TrackSpec& spec = pages.spec;
  const int64_t width = spec.key_width + spec.value_width;
  const Tensor rows{pages.data,
                    DType::f32,
                    {INT32_MAX, pages.page_rows, spec.heads, width},
                    {pages.page_bytes / size_of(DType::f32), width, pages.page_rows * width, 1}};
  return {.key = {rows.slice(3, 0, spec.key_width)},
          .value = {rows.slice(3, spec.key_width, width)},
          .value_width = spec.value_width};
}

RowPagesView view_of(const RowPages& pages) {
  const RowPart keys = row_part(pages.key, pages.key_rope);
  return {keys, pages.value ? row_part(pages.value, {}) : keys, static_cast<int>(pages.page_rows())};
}

bool suits_tensor_cores(const RowPages& pages) {
  const TrackSpec spec = spec_of(pages);
  const bool is_latent =
      !pages.value && spec.key_width <= kMaxLatentKeyWidth && spec.value_width <= kMaxLatentValueWidth;
  const RowPagesView view = view_of(pages);
  return (is_latent || suits_tensor_cores(spec)) && fits_a_tile(view.keys) && fits_a_tile(view.values);
}

}  // namespace farspan::cuda
