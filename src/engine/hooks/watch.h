#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/hooks/hooks.h"
#include "engine/non_finite.h"

namespace farspan {

// Asks how the batch's tokens [begin, end) share their attention among spans of their sequence.
struct SpanQuery {
  std::vector<int32_t> starts{};
  int64_t begin = 0;
  int64_t end = 0;
};

// Who looks at one step.
struct Watch {
  Hooks::List hooks{};
  std::vector<SpanQuery> spans{};
  std::vector<std::span<float>> masses{};  // the answer to each, [tokens, layers, spans]; only on rank 0

  NonFiniteRows* non_finite = nullptr;  // likewise; it has a token before that token's logits are read

  bool is_empty() const { return hooks.empty() && spans.empty(); }
};

}  // namespace farspan
