#pragma once

// The tensors that replace NAME.weight in a checkpoint with 4-bit weights.

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "models/packed_format.h"

namespace farspan {

// In all three, `name` is that of the weight in floats.
bool is_packed(const Checkpoint& checkpoint, const std::string& name);
// Returns [out, in], with `in` rounded up to whole words.
Shape packed_shape(const Checkpoint& checkpoint, const PackedFormat& format, const std::string& name);
// Checks the tensors against `shape` and the format. It reads no code and no group's scale.
Weight packed_weight(const Checkpoint& checkpoint, const PackedFormat& format, const std::string& name,
                     const Shape& shape);

// Refuses the scales of a packed weight that its blocks cannot hold. It reads those of NVFP4.
void check_packed_scales(const Checkpoint& checkpoint, const Weight& weight, const std::string& name);

}  // namespace farspan
