#pragma once

// Backend's ops of these names, on tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/device/device.h"
#include "ops/backend.h"

namespace farspan::cuda {

void stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales, const StreamOptions& options,
                    const Tensor& out, Stream stream);
void mix(const Tensor& weights, const Tensor& x, const Tensor& out, Write write, Stream stream);
// A token outside every sequence gets zeros.
void pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, const Tensor& out, Stream stream);

}  // namespace farspan::cuda
