#pragma once

#include <cstdint>

#include "farspan/tensor.h"

namespace farspan {

// How a router's logit becomes an expert's affinity.
enum class Affinity : uint8_t { softmax, sigmoid, sqrt_softplus };

struct RouterOptions {
  int64_t top_k = 0;
  bool renormalize = true;  // the chosen affinities are divided by their sum
  Affinity affinity = Affinity::softmax;
  float scale = 1;  // multiplies the routing weights
  // Experts are chosen from the `kept_groups` groups of neighbours whose two best experts have the largest
  // sum.
  int64_t groups = 1;
  int64_t kept_groups = 1;
};

struct Routing {
  Tensor experts;            // i32 [T, k]
  Tensor weights;            // f32 [T, k]
  int64_t first_expert = 0;  // the first of the experts that this rank holds
};

// These two route one token. It gets the best k experts by affinity plus the optional bias, best first; ties
// go to the lower expert.
void choose_experts(const float* logits, int64_t experts, const float* bias, const RouterOptions& options,
                    int32_t* chosen);
void routing_weights(const float* logits, int64_t experts, const RouterOptions& options,
                     const int32_t* chosen, float* weights);

}  // namespace farspan
