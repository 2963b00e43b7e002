#include "cache/layout.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

constexpr int64_t kStateAlignment = 64;  // a cache line

// Hands out the bytes of one head of a row, from the front.
class HeadCutter {
 public:
  // `rows` is u8 [pages, page rows, heads, bytes]; it may be absent, to find how many bytes that takes.
  explicit HeadCutter(const Tensor& rows) : rows_(rows) {}

  RowPages cut(const TrackLayout& track) {
    const TrackSpec& spec = track.spec;
    const bool coded = format_info(track.format).coded;
    const int64_t uncoded = coded ? spec.uncoded_width : 0;
    RowPages pages{.key = {}, .value_width = spec.value_width};
    // A coding in groups is its model's own, whose rows are rounded exactly as its authors round them.
    if (!coded || spec.coding.group == 0) {
      pages.key_balance = spec.key_balance;
      pages.value_balance = spec.value_balance;
    }
    if (uncoded > 0) pages.key_rope = {take(DType::bf16, uncoded)};
    pages.key.codes = codes(track, spec.key_width - uncoded);
    if (!track.key_scales_last) pages.key.scales = scales(track, spec.key_width - uncoded);
    if (!spec.value_in_key && spec.value_width > 0)
      pages.value = {codes(track, spec.value_width), scales(track, spec.value_width)};
    if (track.key_scales_last) pages.key.scales = scales(track, spec.key_width - uncoded);
    return pages;
  }
  int64_t bytes() const { return round_up(used_, sizeof(float)); }

 private:
  Tensor codes(const TrackLayout& track, int64_t width) {
    if (const std::optional<DType> floats = format_info(track.format).row_floats) return take(*floats, width);
    return take(track.spec.coding.codes, width / values_per_element(track.spec.coding.codes));
  }
  Tensor scales(const TrackLayout& track, int64_t width) {
    if (!format_info(track.format).coded) return {};
    return take(DType::e8m0, width / track.spec.coding.group_in(width));
  }

  Tensor take(DType dtype, int64_t count) {
    const int64_t size = size_of(dtype);
    const int64_t offset = std::exchange(used_, used_ + count * size);
    if (!rows_) return {};
    Tensor part{rows_.address(0, 0, 0, offset), dtype, rows_.shape, rows_.strides};
    part.shape[3] = count;
    for (int axis = 0; axis < 3; ++axis) part.strides[axis] /= size;
    return part;
  }

  Tensor rows_;
  int64_t used_ = 0;
};

int64_t head_bytes(const TrackLayout& track) {
  HeadCutter cutter({});
  cutter.cut(track);
  return cutter.bytes();
}

bool is_packed(const TrackSpec& spec, CacheFormat format) {
  return format_info(format).packs && spec.is_packable();
}

bool can_hold(const TrackSpec& spec, CacheFormat format) {
  if (spec.is_pooled()) return format == CacheFormat::float32;
  return is_packed(spec, format) || format_info(format).has_row_pages();
}

}  // namespace

std::vector<CacheFormat> track_formats(std::span<const TrackSpec> specs, CacheFormat wanted) {
  std::vector<CacheFormat> formats;
  formats.reserve(specs.size());
  for (const TrackSpec& spec : specs) {
    const CacheFormat fallback = spec.is_pooled() ? CacheFormat::float32 : CacheFormat::bits16;
    formats.push_back(can_hold(spec, wanted) ? wanted : fallback);
  }
  return formats;
}

Pages TrackLayout::pages(std::byte* data, int64_t count) const {
  if (packed) return PackedPages{spec, data, page_rows, page_bytes, format};
  const Shape shape{count, page_rows, spec.heads, page_bytes / page_rows / spec.heads};
  return HeadCutter(Tensor::dense(data, DType::u8, shape)).cut(*this);
}

const std::byte* TrackLayout::data_of(const Pages& pages) {
  if (const auto* packed = std::get_if<PackedPages>(&pages)) return packed->data;
  const auto& rows = std::get<RowPages>(pages);
  return (rows.key_rope ? rows.key_rope : rows.key).codes.address();
}

CacheLayout::CacheLayout(const PageRules& rules, std::span<const TrackSpec> specs,
                         std::span<const CacheFormat> formats, int64_t block_size,
                         std::span<const StateSpec> state_specs, int64_t max_drafts)
    : page_tokens(block_size), slot_drafts(max_drafts) {
  FARSPAN_INVARIANT(formats.size() == specs.size());
  for (const TrackSpec& spec : specs) page_tokens = std::max(page_tokens, spec.ratio);
  for (size_t index = 0; index < specs.size(); ++index) {
    TrackLayout& track = tracks.emplace_back(TrackLayout{specs[index], formats[index]});
    TrackSpec& spec = track.spec;
    FARSPAN_INVARIANT(can_hold(spec, track.format));
    track.packed = is_packed(spec, track.format);
    track.key_scales_last = rules.key_scales_last;
    if (track.packed && spec.window) spec.window->min_page_rows = kPackedBlockRows;
    track.page_rows = spec.window ? window_page_rows(*spec.window) : page_tokens / spec.ratio;
    track.page_bytes = track.packed ? rules.packed_bytes(spec, track.format, track.page_rows)
                                    : track.page_rows * spec.heads * head_bytes(track);
    if (!spec.window) {
      page_bytes += track.page_bytes;
      continue;
    }
    const size_t pool = std::ranges::find(windows, *spec.window) - windows.begin();
    if (pool == windows.size()) windows.push_back(*spec.window);
    window_page_bytes.resize(windows.size());
    window_page_bytes[pool] += track.page_bytes;
    track.pool = pool;
  }
  // Windows and states choose their snapshots apart, so a model with both would seldom have a whole one.
  FARSPAN_INVARIANT(windows.empty() || state_specs.empty());
  for (const StateSpec& spec : state_specs) {
    states.push_back({spec, slot_bytes});
    const int64_t values = spec.values + max_drafts * spec.draft_values;
    slot_bytes += round_up(values * size_of(DType::f32), kStateAlignment);
  }
}

int64_t CacheLayout::bounded_bytes(const PageManagerOptions& size) const {
  int64_t bytes = size.state.reserved_slots * slot_bytes;
  for (size_t pool = 0; pool < windows.size(); ++pool)
    bytes += size.window_pages(pool) * window_page_bytes[pool];
  return bytes;
}

// Under a larger budget the windows may grow, to half of it.
int64_t CacheLayout::budget_for(int64_t pages, const PageManagerOptions& size) const {
  const int64_t paged = pages * page_bytes;
  return paged + std::max(windows.empty() ? 0 : paged, bounded_bytes(size));
}

}  // namespace farspan
