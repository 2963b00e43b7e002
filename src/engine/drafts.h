#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"

namespace farspan {

constexpr int64_t kMostNgramDrafts = 7;

// What followed the longest earlier occurrence of the end of `tokens`, the latest among equals. The longer
// that match, the more drafts, up to `most`. Beside `others` running requests a wrong draft costs more, so it
// takes a longer one.
std::vector<Token> draft_from_context(std::span<const Token> tokens, int64_t most, int64_t others);

}  // namespace farspan
