#pragma once

// What `farspan diff` and `farspan check` find.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "inspect/difference.h"

namespace farspan {

// The tokens that rows belong to. Without a list, row i is at position i of request 0.
struct TokenRows {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> requests;
};

enum class Verdict : uint8_t {
  ok,
  unclear,     // it shows no fault, but would not show one
  differs,     // beyond what its inputs and its own rounding explain
  not_finite,  // both sides have a NaN or an infinity
  inherited,   // it follows from a stage that is at fault
};

// The result for one stage. The row of each Coord is a token's index.
struct Finding {
  static constexpr int64_t kMaxColumns = 128;
  // Values that lie further apart are not called "ok", however much rounding may explain.
  static constexpr double kMaxOkError = 0.1;

  // `rows` are the tokens of the difference's rows, out of `tokens`; if empty, all.
  Finding(std::string name, Difference measured, const Allowance& allowed, std::optional<Coord> first,
          std::span<const int64_t> rows = {}, int64_t tokens = 0);

  bool is_fault() const { return verdict == Verdict::differs || verdict == Verdict::not_finite; }
  void inherit();

  std::string tap;
  Difference difference;  // without its list of errors
  Allowance allowance;
  Verdict verdict = Verdict::ok;
  std::optional<Coord> parts_at;  // where a fault first shows
  std::string cause{};            // if it is known
  // The worst error among each `column_rows` tokens; NaN where there is no row.
  std::vector<float> profile;
  int64_t column_rows = 1;
  bool by_token = true;  // false for a weight
};

struct Report {
  // Calls the stages that are "ok" and that `is_meant` picks "unclear", and notes the reason.
  void mark_unclear(std::string reason, FunctionRef<bool(const Finding&)> is_meant);
  // Marks as unclear the stages whose values are too far apart, or not all numbers.
  void mark_weak_agreement();

  std::string precision;  // whose rounding was allowed for
  TokenRows rows{};
  std::vector<Finding> findings{};  // in forward order
  std::vector<std::string> notes{};
  int64_t uncompared = 0;  // stages that could not be compared
};

}  // namespace farspan
