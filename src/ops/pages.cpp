#include "ops/pages.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/dtype.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

float power_of_two_above(float value) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x7FFFFF) & 0x7F800000);
}

std::byte* codes_at(const Channels& channels, RowSlot place, int64_t head, int64_t channel) {
  return channels.codes.address(place.page, place.slot, head,
                                channel / values_per_element(channels.codes.dtype));
}

}  // namespace

TrackSpec spec_of(const Pages& pages) {
  if (const auto* packed = std::get_if<PackedPages>(&pages)) return packed->spec;
  const auto& rows = std::get<RowPages>(pages);
  return {.heads = rows.key.codes.shape[2],
          .key_width = rows.key.width() + rows.key_rope.width(),
          .value_width = rows.value_width,
          .key_balance = rows.key_balance,
          .value_balance = rows.value_balance};
}

float scale_for(DType codes, Scaling scaling, std::span<const float> group) {
  int32_t peak_bits = 0;
  for (const float value : group) peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  const auto peak = std::bit_cast<float>(peak_bits);
  if (!std::isfinite(peak)) return NAN;

  // The floors are those of DeepSeek's code, and of the layout with one scale a row.
  const float largest = codes == DType::e4m3 ? 448 : codes == DType::e2m1x2 ? 6 : 32767;
  if (scaling == Scaling::exact) return std::max(peak / largest, codes == DType::e4m3 ? 1e-12F : 0x1p-126F);
  return power_of_two_above(std::max(peak, codes == DType::e4m3 ? 1e-4F : largest * 0x1p-126F) / largest);
}

void read_channels(const Channels& channels, RowSlot place, int64_t head, float* out) {
  widen(codes_at(channels, place, head, 0), channels.codes.dtype, channels.width(), out);
  if (!channels.scales) return;
  const int64_t group = channels.group();
  for (int64_t first = 0; first < channels.width(); first += group) {
    float scale = 0;
    widen(channels.scales.address(place.page, place.slot, head, first / group), channels.scales.dtype, 1,
          &scale);
    for (int64_t i = first; i < first + group; ++i) out[i] *= scale;
  }
}

void write_channels(const Channels& channels, RowSlot place, int64_t head, const float* values) {
  const DType dtype = channels.codes.dtype;
  if (!channels.scales) return narrow(values, channels.width(), dtype, codes_at(channels, place, head, 0));

  const int64_t group = channels.group();
  for (int64_t first = 0; first < channels.width(); first += group) {
    const float scale = scale_for(dtype, channels.scaling, std::span(values + first, group));
    narrow(&scale, 1, channels.scales.dtype,
           channels.scales.address(place.page, place.slot, head, first / group));
    std::array<float, 64> scaled{};
    for (int64_t channel = first; channel < first + group; channel += std::ssize(scaled)) {
      const int64_t count = std::min(std::ssize(scaled), first + group - channel);
      for (int64_t i = 0; i < count; ++i) scaled[i] = values[channel + i] / scale;
      narrow(scaled.data(), count, dtype, codes_at(channels, place, head, channel));
    }
  }
}

}  // namespace farspan
