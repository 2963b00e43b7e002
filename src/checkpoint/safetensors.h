#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/json.h"
#include "checkpoint/tensor_file.h"

namespace farspan {

// Returns a dtype's name in a safetensors header.
std::string_view format_of(DType dtype);

// One safetensors file: a 64-bit length, a JSON header of that length, then the tensors with no gaps.
class SafetensorsFile : public TensorFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path)
      : SafetensorsFile(path, std::make_unique<MappedFile>(path)) {}
  SafetensorsFile(const std::filesystem::path& path, std::shared_ptr<const MappedFile> mapping);

  // Parses the header again.
  Json metadata() const;

 private:
  std::string path_;
};

}  // namespace farspan
