#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "farspan/tensor.h"
#include "platform/output_file.h"

namespace farspan {

using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

// For a file whose metadata has this `format`. It replaces only one of the same format that
// `write_safetensors` wrote, and is private unless it holds kernel vectors.
OutputPolicy safetensors_policy(std::string_view format);

// Writes the header, and the dense tensors that have data. Returns where each one's bytes begin in the file.
std::map<std::string, int64_t> write_safetensors(const OutputFile& file, const NamedTensors& tensors,
                                                 const Metadata& metadata);

}  // namespace farspan
