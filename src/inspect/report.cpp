#include "inspect/report.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/integers.h"
#include "engine/hooks/tap_names.h"

namespace farspan {
namespace {

// Two runs that fail alike do not agree. But logits may be masked with infinities, and a tensor that is no
// tap may have NaN in unused slots.
std::optional<Coord> shared_failure(std::string_view name, const Difference& difference) {
  if (!is_tap(name)) return difference.any_finite ? std::nullopt : difference.shared_nan;
  const std::optional<Coord>& nan = difference.shared_nan;
  const std::optional<Coord>& infinity = difference.shared_infinity;
  if (!infinity || (name == kLogitsTap && difference.any_finite)) return nan;
  return nan && nan->row <= infinity->row ? nan : infinity;
}

}  // namespace

Finding::Finding(std::string name, Difference measured, const Allowance& allowed, std::optional<Coord> first,
                 std::span<const int64_t> rows, int64_t tokens)
    : tap(std::move(name)), difference(std::move(measured)), allowance(allowed), parts_at(first) {
  if (!first) parts_at = shared_failure(tap, difference);
  if (parts_at) verdict = first ? Verdict::differs : Verdict::not_finite;
  const std::vector<float> errors = std::exchange(difference.errors, {});
  const auto token_of = [&](int64_t row) { return rows.empty() ? row : rows[row]; };
  if (rows.empty()) tokens = std::ssize(errors) / difference.heads;
  column_rows = std::max<int64_t>(ceil_div(tokens, kMaxColumns), 1);
  profile.assign(ceil_div(tokens, column_rows), std::numeric_limits<float>::quiet_NaN());
  for (int64_t i = 0; i < std::ssize(errors); ++i) {
    float& worst = profile[token_of(i / difference.heads) / column_rows];
    worst = std::fmax(worst, errors[i]);
  }
  difference.max_error_at.row = token_of(difference.max_error_at.row);
  if (parts_at) parts_at->row = token_of(parts_at->row);
}

void Finding::inherit() {
  verdict = Verdict::inherited;
  parts_at.reset();
  cause.clear();
}

void Report::mark_unclear(std::string reason, FunctionRef<bool(const Finding&)> is_meant) {
  bool any = false;
  for (Finding& finding : findings) {
    if (finding.verdict != Verdict::ok || !is_meant(finding)) continue;
    finding.verdict = Verdict::unclear;
    any = true;
  }
  if (any) notes.push_back(std::move(reason));
}

void Report::mark_weak_agreement() {
  mark_unclear(
      text("a stage that is over {:.0f}% off is unclear: rounding may explain that much, but so may a fault",
           100 * Finding::kMaxOkError),
      [](const Finding& finding) { return finding.difference.overall() > Finding::kMaxOkError; });
  mark_unclear("a tensor with NaN in the same places on both sides is unclear: only its other values agree",
               [](const Finding& finding) { return finding.difference.shared_nan.has_value(); });
}

}  // namespace farspan
