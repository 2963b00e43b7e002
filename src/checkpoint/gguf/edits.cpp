#include "checkpoint/gguf/edits.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/config.h"

namespace farspan {
namespace {

int64_t places_of_head(GgufOrder order, const GgufSettings& settings) {
  return order == GgufOrder::tiled_channels ? settings.linear.value_width : 1;
}

int64_t stored_place(GgufOrder order, int64_t place, int64_t length, const GgufSettings& settings) {
  if (order == GgufOrder::kept) return place;
  if (order == GgufOrder::rope_pairs) {
    const int64_t half = settings.head_width / 2;
    const int64_t within = place % settings.head_width;
    return place - within + 2 * (within % half) + within / half;
  }
  const int64_t width = places_of_head(order, settings);
  const int64_t first = length - settings.linear.value_heads * width;
  if (place < first) return place;
  const int64_t head = (place - first) / width;
  const int64_t group = settings.linear.value_heads / settings.linear.key_heads;
  return place + (head % group * settings.linear.key_heads + head / group - head) * width;
}

}  // namespace

GgufEdit edit_of(std::span<const GgufEdit> edits, std::string_view name, const GgufSettings& settings) {
  const auto found =
      std::ranges::find_if(edits, [&](const GgufEdit& one) { return name.starts_with(one.name); });
  GgufEdit edit = found != edits.end() ? *found : GgufEdit{};
  for (GgufOrder* order : {&edit.rows, &edit.columns}) {
    if (*order != GgufOrder::rope_pairs && !settings.linear.is_tiled) *order = GgufOrder::kept;
  }
  return edit;
}

bool holds_heads(GgufOrder order, int64_t length, const GgufSettings& settings) {
  if (order == GgufOrder::kept) return true;
  if (length > Config::kMaxSize) return false;
  if (order == GgufOrder::rope_pairs)
    return length % settings.head_width == 0 && settings.head_width % 2 == 0;
  return length >= settings.linear.value_heads * places_of_head(order, settings);
}

std::vector<int32_t> stored_places(GgufOrder order, int64_t length, const GgufSettings& settings) {
  std::vector<int32_t> places(length);
  for (int64_t place = 0; place < length; ++place)
    places[place] = static_cast<int32_t>(stored_place(order, place, length, settings));
  return places;
}

void restore_values(GgufEdit::Values edit, std::span<float> values) {
  for (float& value : values) {
    if (edit == GgufEdit::Values::plus_one) value -= 1;
    // Through double, so that no C library's logf decides the last bit.
    if (edit == GgufEdit::Values::negated_exp) value = static_cast<float>(std::log(double{-value}));
  }
}

}  // namespace farspan
