#pragma once

#include "checkpoint/config.h"
#include "models/weights.h"

namespace farspan {

// Refuses any quantisation but FP8 in tiles of 128 by 128, with or without FP4 experts. If the folder's
// tensors are all plain, what the config says of quantisation has no effect, and is not refused.
StoredDTypes read_stored_dtypes(const Config& config);

}  // namespace farspan
