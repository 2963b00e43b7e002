#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/batch.h"
#include "farspan/sampling.h"

namespace farspan {

// Drafts by prompt lookup: returns what followed the earlier place that is most like the end of `tokens`,
// allowing for replaced, added and missing tokens. A closer match earns more drafts. `extra` is added to that
// count, and `max_drafts` limits it.
std::vector<Token> draft_from_context(std::span<const Token> tokens, int64_t max_drafts, int64_t extra);

}  // namespace farspan
