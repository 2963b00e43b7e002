#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "farspan/tensor.h"
#include "formats/block_type.h"
#include "platform/mapped_file.h"

namespace farspan {

// A tensor as its header describes it. One of a format that we do not know is a fault only if it is needed.
struct StoredTensor {
  std::string format;  // the type's name, as the file spells it
  std::optional<DType> dtype;
  std::optional<BlockType> blocks;  // set in place of a dtype; blocks run along the last axis
  std::vector<int64_t> extents;     // the slowest first
  int64_t elements = 0;
  std::string_view bytes;  // the tensor's data, which may be unaligned
};

// A mapped file that has a header and then tensors. Each format's constructor checks all that the header
// claims against the file, throws FileError, and reads no tensor.
class TensorFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  const Tensors& tensors() const { return tensors_; }
  std::string_view header() const { return header_; }
  const MappedFile& mapping() const { return *mapping_; }

 protected:
  explicit TensorFile(std::shared_ptr<const MappedFile> mapping) : mapping_(std::move(mapping)) {}

  std::shared_ptr<const MappedFile> mapping_;
  std::string_view header_;
  Tensors tensors_;
};

}  // namespace farspan
