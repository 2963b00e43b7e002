#include "engine/non_finite.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/error.h"
#include "core/integers.h"
#include "engine/hooks/tap_names.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

std::span<const float> row_of(const Tensor& value, int64_t row) {
  return {value.at<float>(row), static_cast<size_t>(value.shape.elements() / value.shape[0])};
}

bool can_be_sampled(std::span<const float> logits) {
  return std::ranges::all_of(logits, [](float logit) { return logit < INFINITY; }) &&
         std::ranges::any_of(logits, [](float logit) { return std::isfinite(logit); });
}

}  // namespace

std::vector<int32_t> non_finite_rows(const Tensor& value, ThreadPool& pool) {
  constexpr int64_t kPiece = 4096;
  if (value.shape[0] == 0) return {};
  const int64_t width = std::ssize(row_of(value, 0));
  const int64_t pieces = ceil_div(width, kPiece);
  std::vector<std::atomic<bool>> faulty(value.shape[0]);
  pool.for_each(value.shape[0] * pieces, kPiece, [&](int64_t item) {
    const int64_t first = item % pieces * kPiece;
    if (!all_finite(row_of(value, item / pieces).subspan(first, std::min(kPiece, width - first))))
      faulty[item / pieces] = true;
  });
  std::vector<int32_t> rows;
  for (int32_t row = 0; row < value.shape[0]; ++row) {
    if (faulty[row]) rows.push_back(row);
  }
  return rows;
}

void NonFiniteRows::note_layers(int64_t token, int32_t mark) {
  if (mark != 0) causes_.emplace(token, Cause{text("layer {}", mark - 1)});
}

void NonFiniteRows::note_logits(int64_t token) { causes_.emplace(token, Cause{"the output head"}); }

void NonFiniteRows::note_patch(const std::string& tap, const Tensor& value, std::span<const int32_t> tokens,
                               std::span<const int32_t> faulty_before) {
  patched_ = true;
  for (const int32_t row : non_finite_rows(value)) {
    if (std::ranges::binary_search(faulty_before, row)) continue;
    if (tap == kLogitsTap && can_be_sampled(row_of(value, row))) continue;
    causes_.emplace(tokens[row], Cause{text("a hook's patch of {}", tap), /*is_the_model=*/false});
  }
}

std::string NonFiniteRows::describe_first(int64_t begin, int64_t end, int64_t position) const {
  const auto first = causes_.lower_bound(begin);
  if (first == causes_.end() || first->first >= end) return {};
  const auto& [token, cause] = *first;
  const char* blame =
      patched_ ? ", in a step that a hook patched" : "; the checkpoint's weights are probably damaged";
  return text("{} gave a value that is not finite (NaN or infinity) at position {}{}", cause.source,
              position + token - begin, cause.is_the_model ? blame : "");
}

}  // namespace farspan
