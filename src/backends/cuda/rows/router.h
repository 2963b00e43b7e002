#pragma once

// Backend's ops of these names, on tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/device/device.h"
#include "ops/routing.h"

namespace farspan::cuda {

// A score of NaN counts as the best, so that it reaches the weights.
void choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options,
                    const Tensor& chosen, Stream stream);
void routing_weights(const Tensor& logits, const RouterOptions& options, const Routing& routing,
                     Stream stream);

}  // namespace farspan::cuda
