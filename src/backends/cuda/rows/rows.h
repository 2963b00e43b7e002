#pragma once

// Backend's ops of these names, on tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/device/device.h"
#include "ops/backend.h"

namespace farspan::cuda {

void take_rows(const Tensor& table, const Tensor& ids, const Tensor& out, Stream stream);
// The last axes too may have any stride.
void convert(const Tensor& x, const Tensor& out, Stream stream);
void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out, Stream stream);
void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps, const Tensor& out,
                Stream stream);
void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out,
                 Stream stream);
void rope(const Tensor& x, const Tensor& angles, Rotation rotation, Stream stream);
void hadamard(const Tensor& x, Stream stream);
void round_as(const Tensor& x, const Coding& coding, Stream stream);
void mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks, Stream stream);

}  // namespace farspan::cuda
