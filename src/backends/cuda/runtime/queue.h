#pragma once

#include "backends/cuda/device/device.h"
#include "platform/memory.h"

namespace farspan::cuda {

// Where an op's work goes. An op takes scratch memory within a scope of its own, by sizes that follow from
// shapes alone, and never reads the GPU's memory on the host. So a graph can hold it.
struct Queue {
  Stream stream;
  Arena& scratch;  // GPU memory, handed out at multiples of 256 bytes
};

}  // namespace farspan::cuda
