#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"

namespace farspan {

constexpr int64_t kMaxNgramDrafts = 7;

// What followed the earlier place that is most like the end of `tokens`, in which tokens may have been
// replaced, added or left out. The more alike, the more drafts; then `extra` more or fewer, and `most` at
// most.
std::vector<Token> draft_from_context(std::span<const Token> tokens, int64_t most, int64_t extra);

}  // namespace farspan
