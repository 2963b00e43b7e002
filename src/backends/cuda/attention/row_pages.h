#pragma once

// Backend's ops of these names on RowPages, which may lie in pinned memory. Each only queues work on the
// stream, and passes over tokens outside every sequence.

#include "backends/cuda/device/device.h"
#include "ops/attention.h"

namespace farspan::cuda {

// If rows of a sequence share a slot, the last is stored. Two sequences may not write to one slot.
void write_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                const Tensor& values, Stream stream);
void read_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
               Stream stream);

}  // namespace farspan::cuda
