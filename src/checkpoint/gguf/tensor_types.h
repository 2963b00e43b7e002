#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "farspan/tensor.h"
#include "formats/block_type.h"

namespace farspan {

// A tensor's type in a GGUF file. So many values take so many bytes.
struct GgmlType {
  std::string_view name;
  int64_t values = 1;
  int64_t bytes = 0;
  std::optional<DType> dtype{};
  std::optional<BlockType> blocks{};
};

// It is unset for a type that mainline llama.cpp does not write.
std::optional<GgmlType> ggml_type(uint32_t id);
// Names such a type, and says where it comes from.
std::string describe_foreign_type(uint32_t id);

}  // namespace farspan
