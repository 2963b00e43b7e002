#pragma once

#include "checkpoint/config.h"
#include "models/weights.h"

namespace farspan {

// Refuses any quantisation but FP8 in tiles of 128 by 128, FP4 experts and the packed formats, and returns
// what reading the last takes. If the folder's tensors are all plain, what the config says of quantisation
// has no effect, and is not refused.
PackedFormat check_quantization(const Config& config);

// The same checks, for config-only weights.
StoredDTypes read_stored_dtypes(const Config& config);

}  // namespace farspan
