#pragma once

// Backend's ops of these names, on tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/device.h"
#include "ops/backend.h"

namespace farspan::cuda {

void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out, Stream stream);
void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out,
                 Stream stream);
void rope(const Tensor& x, const Tensor& angles, Rotation rotation, Stream stream);

}  // namespace farspan::cuda
