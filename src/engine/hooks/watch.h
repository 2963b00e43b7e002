#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "engine/hooks/hooks.h"
#include "engine/non_finite.h"

namespace farspan {

// Asks how the batch's tokens [begin, end) divide their attention among spans of their sequence.
struct SpanQuery {
  std::vector<int32_t> starts{};
  int64_t begin = 0;
  int64_t end = 0;
  // Each is a layer and one of its query heads. With none, the answer has each layer's mean over its heads.
  std::vector<std::pair<int32_t, int32_t>> heads{};
};

// The hooks, attention queries and checks that observe one step.
struct Watch {
  Hooks::List hooks{};
  std::vector<SpanQuery> spans{};
  // Rank 0 writes each query's answer here, as [tokens, heads or layers, spans], before any logits are read.
  std::vector<std::span<float>> masses{};

  // Only rank 0 sets this. A token is noted in it before that token's logits are read.
  NonFiniteRows* non_finite = nullptr;

  bool is_empty() const { return hooks.empty() && spans.empty(); }
};

}  // namespace farspan
