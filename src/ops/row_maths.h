#pragma once

// The definitions of small ops, on one row. backend.h says what each computes.

#include <cstdint>
#include <span>

#include "core/track.h"

namespace farspan {

constexpr int64_t kMaxStreams = 16;

struct StreamOptions {
  int64_t streams = 0;
  int64_t rounds = 0;  // Sinkhorn iterations
  float eps = 0;
};

void layer_norm(std::span<const float> x, const float* weight, const float* bias, float eps, float* out);
void hadamard(std::span<float> x);
void round_as(const Coding& coding, std::span<float> x);
// out[c] = sum_i softmax_i(gates[i][c] + biases[i][c]) * values[i][c]
struct PooledRow {
  const float* values;
  const float* gates;
  const float* biases;
};
void pool(std::span<const PooledRow> rows, std::span<float> out);
// `y`, `base` and `out` have n values, or n * (n + 2) with three scales.
void stream_weights(std::span<const float> y, const float* base, const float* scales,
                    const StreamOptions& options, float* out);

}  // namespace farspan
