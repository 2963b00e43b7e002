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

// Of one stage. The rows of its places count tokens.
struct Finding {
  static constexpr int64_t kMostColumns = 128;

  // `rows` are the tokens of the difference's rows, out of `tokens`; if empty, all.
  Finding(std::string name, Difference measured, const Allowance& allowed, std::optional<Place> first,
          std::span<const int64_t> rows = {}, int64_t tokens = 0);

  std::string tap;
  Difference difference;  // without its list of errors
  Allowance allowance;
  std::optional<Place> parts_at;
  std::string cause{};  // if it is known
  // The worst error among each `column_rows` tokens; NaN where there is no row.
  std::vector<float> profile;
  int64_t column_rows = 1;
  bool by_token = true;  // false for a weight
};

struct Report {
  std::string precision;  // whose rounding was allowed for
  TokenRows rows{};
  std::vector<Finding> findings{};  // in forward order
  std::vector<std::string> notes{};
};

}  // namespace farspan
