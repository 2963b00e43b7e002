#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "farspan/tensor.h"
#include "platform/mapped_file.h"

namespace farspan {

// A tensor as its header describes it. One of a format that we do not know is a fault only if it is needed.
struct StoredTensor {
  std::string format;  // as the file spells it
  std::optional<DType> dtype;
  std::vector<int64_t> extents;
  int64_t elements = 0;
  std::string_view bytes;  // at any alignment
};

// Returns a dtype's name in a safetensors header.
std::string_view format_of(DType dtype);

// One safetensors file: a 64-bit length, a JSON header of that length, then the tensors with no gaps.
class SafetensorsFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  // Checks all that the header claims against the file, and throws FileError. Reads no tensor.
  explicit SafetensorsFile(const std::filesystem::path& path)
      : SafetensorsFile(path, std::make_unique<MappedFile>(path)) {}
  SafetensorsFile(const std::filesystem::path& path, std::shared_ptr<const MappedFile> mapping);

  const Tensors& tensors() const { return tensors_; }
  // Parses the header again.
  Json metadata() const;
  std::string_view header() const { return header_; }
  const MappedFile& mapping() const { return *mapping_; }

 private:
  std::string path_;
  std::shared_ptr<const MappedFile> mapping_;
  std::string_view header_;
  Tensors tensors_;
};

}  // namespace farspan
