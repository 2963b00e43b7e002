#pragma once

#include <functional>
#include <span>

#include "backends/cuda/device/device.h"

namespace farspan::cuda::simulator {

// Queues or captures host code as if it were a kernel, which is how the double of a library call runs. Each
// of `arguments` that points to the host's memory must point to pinned memory.
void enqueue_kernel(Stream stream, std::span<const void* const> arguments, std::function<void()> kernel);

}  // namespace farspan::cuda::simulator
