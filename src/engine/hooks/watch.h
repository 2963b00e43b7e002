#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/hooks/hooks.h"
#include "engine/non_finite.h"

namespace farspan {

// Asks how the batch's tokens [begin, end) divide their attention among spans of their sequence.
struct SpanQuery {
  std::vector<int32_t> starts{};
  int64_t begin = 0;
  int64_t end = 0;
};

// The hooks, attention queries and checks that observe one step.
struct Watch {
  Hooks::List hooks{};
  std::vector<SpanQuery> spans{};
  // Rank 0 writes each query's answer here, as [tokens, layers, spans].
  std::vector<std::span<float>> masses{};

  // Only rank 0 sets this. A token is noted in it before that token's logits are read.
  NonFiniteRows* non_finite = nullptr;

  bool is_empty() const { return hooks.empty() && spans.empty(); }
};

}  // namespace farspan
