#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "farspan/tensor.h"
#include "inspect/output_file.h"

namespace farspan {

using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

// Writes the header, and the dense tensors that have data. Returns where each one's bytes begin in the file.
std::map<std::string, int64_t> write_safetensors(const OutputFile& file, const NamedTensors& tensors,
                                                 const Metadata& metadata);

}  // namespace farspan
