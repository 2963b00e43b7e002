#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace farspan {

// The sorted names of a model folder's tensors, or none if it has no weights. An index needs no shard.
std::vector<std::string> tensor_names(const std::filesystem::path& folder);

// Both refuse a LoRA or another adapter, since the base model would answer without it.
void refuse_adapter_files(const std::filesystem::path& folder);
void refuse_adapter_tensors(const std::filesystem::path& folder);

}  // namespace farspan
