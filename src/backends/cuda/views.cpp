#include "backends/cuda/views.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/numbers.h"

namespace farspan::cuda {
namespace {

constexpr int64_t kMostSeparateWidth = 256;
constexpr int64_t kMostKeyWidth = 576;

static_assert(kSegment == kSegmentKeys);

int chunks_in(int64_t width) { return static_cast<int>(ceil_div(width, kChunk)); }

void check_separate_widths(const TrackSpec& spec) {
  require(std::max(spec.key_width, spec.value_width) <= kMostSeparateWidth,
          "CUDA attention takes keys and separate values of at most {} channels, got {} and {}",
          kMostSeparateWidth, spec.key_width, spec.value_width);
}

PagedBytes bytes_of(const Tensor& x) {
  if (!x) return {};
  const auto stride = [&](int axis) { return x.shape[axis] > 1 ? x.strides[axis] * size_of(x.dtype) : 0; };
  return {x.at<char>(), stride(0), stride(1), stride(2)};
}

// The largest power of two, up to 16, that divides `bytes` and the address of every row.
int alignment_of(const PagedBytes& rows, int64_t bytes) {
  const uint64_t all = reinterpret_cast<uintptr_t>(rows.data) | rows.page_stride | rows.slot_stride |
                       rows.head_stride | bytes | 16;
  return 1 << std::countr_zero(all);
}

ChannelsView view_of(std::string_view name, const Channels& channels) {
  if (!channels) return {};
  const DType dtype = channels.codes.dtype;
  require(dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::e4m3,
          "CUDA attention reads {} in float16, bfloat16 or float8_e4m3fn, got {}", name, name_of(dtype));
  require(channels.group() % kChunk == 0,
          "CUDA attention needs {} in groups of a multiple of {} channels, got {}", name, kChunk,
          channels.group());
  ChannelsView view{.codes = bytes_of(channels.codes),
                    .scales = bytes_of(channels.scales),
                    .code = dtype == DType::f16    ? Code::f16
                            : dtype == DType::bf16 ? Code::bf16
                                                   : Code::e4m3,
                    .chunks = chunks_in(channels.width())};
  view.copy_bytes = alignment_of(view.codes, channels.width() * size_of(dtype));
  require(view.copy_bytes >= 4, "CUDA attention needs each row of {} at a multiple of 4 bytes", name);
  if (!channels.scales) return view;

  require(dtype == DType::e4m3, "CUDA attention takes scales only for float8_e4m3fn, but {} are {}", name,
          name_of(dtype));
  require(channels.scales.shape[3] <= kMostGroups,
          "CUDA attention takes at most {} scales a row, but {} have {}", kMostGroups, name,
          channels.scales.shape[3]);
  view.float_scales = channels.scales.dtype == DType::f32;
  require(!view.float_scales || alignment_of(view.scales, 4) == 4,
          "CUDA attention needs the float32 scales of {} at a multiple of 4 bytes", name);
  view.groups = static_cast<int>(channels.scales.shape[3]);
  view.group_inverse = static_cast<int>(ceil_div(1 << 16, chunks_in(channels.group())));
  return view;
}

}  // namespace

PartialView view_of(const Partial& partial) {
  const Shape& shape = partial.values.shape;
  require(shape[1] < 1 << 16 && shape[0] * shape[1] < 1 << 30,
          "CUDA attention takes fewer than 2^16 heads and 2^30 queries at once, got {}", shape.str());
  return {rows_of<float>(partial.max), rows_of<float>(partial.sum), rows_of<float>(partial.values),
          static_cast<int>(shape[0]),  static_cast<int>(shape[1]),  static_cast<int>(shape[2])};
}

SequencesView view_of(const Sequences& sequences) {
  return {sequences.query_starts.at<int32_t>(), static_cast<int>(sequences.query_starts.shape[0] - 1),
          rows_of<const int32_t>(sequences.block_table)};
}

int64_t packed_page_bytes(const TrackSpec& spec, int64_t page_rows) {
  check_separate_widths(spec);
  return page_rows * spec.heads * 16 * (chunks_in(spec.key_width) + chunks_in(spec.value_width));
}

PackedView view_of(const PackedPages& pages) {
  check_separate_widths(pages.spec);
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

RowPagesView view_of(const RowPages& pages) {
  const TrackSpec spec = spec_of(pages);
  if (pages.value) check_separate_widths(spec);
  require(spec.key_width <= kMostKeyWidth && spec.value_width <= kMostValueWidth,
          "CUDA attention takes keys of at most {} channels and values of at most {}, got {} and {}",
          kMostKeyWidth, kMostValueWidth, spec.key_width, spec.value_width);
  require(!pages.key_tail.scales, "CUDA attention takes no scales for the keys' last channels");
  return {view_of("keys", pages.key), view_of("the keys' last channels", pages.key_tail),
          view_of("values", pages.value), static_cast<int>(pages.page_rows())};
}

}  // namespace farspan::cuda
