#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "checkpoint/tensor_file.h"
#include "core/function_ref.h"

namespace farspan {

// The limits of one file's header. The largest vocabularies take a million items and 16 MB.
constexpr uint64_t kMaxGgufHeaderBytes = uint64_t{1} << 28;
constexpr uint64_t kMaxGgufKeys = 65536;
constexpr uint64_t kMaxGgufTensors = 65536;
constexpr uint64_t kMaxGgufNameBytes = 1024;           // the longest name of a key or a tensor
constexpr uint64_t kMaxGgufItems = uint64_t{1} << 24;  // items in all lists together

// The value of a key, still in the file: one item or a list of them.
struct GgufValue {
  // Only what int64_t cannot hold is a uint64_t. A string need not be UTF-8.
  using Item = std::variant<int64_t, uint64_t, float, double, bool, std::string_view>;

  void for_each(FunctionRef<void(const Item&)> visit) const;
  // Returns the item of a value that is no list, if it has that type.
  template <class T>
  std::optional<T> as() const {
    std::optional<T> found;
    if (is_list) return found;
    for_each([&](const Item& item) {
      if (const T* value = std::get_if<T>(&item)) found = *value;
    });
    return found;
  }

  uint32_t type = 0;  // the items' type, as the file numbers it
  bool is_list = false;
  int64_t count = 1;
  std::string_view bytes;
};

// One GGUF file of version 2 or 3: keys, a list of tensors, and their data.
class GgufFile : public TensorFile {
 public:
  using Keys = std::map<std::string, GgufValue, std::less<>>;

  explicit GgufFile(const std::filesystem::path& path) : GgufFile(path, std::make_shared<MappedFile>(path)) {}
  GgufFile(std::filesystem::path path, std::shared_ptr<const MappedFile> mapping);

  const std::filesystem::path& path() const { return path_; }
  const Keys& keys() const { return keys_; }
  // Both are unset for a key that is absent, and throw FileError for one of another type.
  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<std::string_view> string(std::string_view key) const;

 private:
  template <class T>
  std::optional<T> value(std::string_view key, std::string_view expected) const;

  std::filesystem::path path_;
  Keys keys_;
};

// Makes a name from a file fit for a message of one line.
std::string printable(std::string_view name);

}  // namespace farspan
