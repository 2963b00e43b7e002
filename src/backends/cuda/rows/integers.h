#pragma once

// CudaBackend's ops of these names. Each only queues work on the stream.

#include "backends/cuda/device/device.h"
#include "ops/attention.h"

namespace farspan::cuda {

void copy_integers(const Tensor& x, const Tensor& out, Stream stream);
void check_lists(const Source& source, const Tensor& rows, const Tensor& fault, Stream stream);

}  // namespace farspan::cuda
