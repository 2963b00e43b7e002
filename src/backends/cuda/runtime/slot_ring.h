#pragma once

#include <memory>

#include "backends/cuda/device/device.h"
#include "ops/device.h"

namespace farspan::cuda {

// The slots are read by work on `compute`, and filled on a stream of the ring's own.
std::unique_ptr<SlotRing> make_slot_ring(Allocator& memory, Stream compute, int64_t slots,
                                         int64_t slot_bytes);

}  // namespace farspan::cuda
