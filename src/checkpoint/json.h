#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace farspan {

// The safetensors library's limit for a header.
constexpr size_t kMaxJsonBytes = 100'000'000;
constexpr int kMaxJsonDepth = 64;
constexpr size_t kMaxJsonItems = 65536;  // the longest list that is read

// A value in a JSON document that knows where it stands, so that a read of the wrong type can name it.
// An absent value reads like null.
class Json {
 public:
  // What a fault is reported as: std::invalid_argument or FileError.
  enum class Blame : uint8_t { argument, file };

  // `text` holds an object. Messages begin with `source`.
  static Json parse(std::string_view text, std::string source, Blame blame);
  // A file that does not parse is a FileError, whatever `blame` says of its values.
  static Json read(const std::filesystem::path& path, Blame blame);

  // Returns `text` as a JSON string literal.
  static std::string quote(std::string_view text);

  // True if the value is neither absent nor null.
  explicit operator bool() const;
  // Whether the value is written in the document, if only as null.
  bool is_written() const { return value_ != nullptr; }
  bool is_list() const;
  bool is_number() const;
  // Whether it is absent, null, false, zero or empty, which is how configs turn a feature off.
  bool is_off() const;

  Json operator[](std::string_view key) const;
  // Both are empty for null.
  std::vector<std::string> keys() const;
  std::vector<Json> items() const;

  int64_t integer(int64_t min, int64_t max) const;
  double number() const;
  bool boolean() const;
  std::string string() const;
  // Returns the value as JSON in a canonical form, however it was laid out.
  std::string dump() const;
  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }

  // "SOURCE: PATH must be EXPECTED, got VALUE"
  [[noreturn]] void refuse_as_not(std::string_view expected) const;
  // "SOURCE: PATH is VALUE, but REASON"
  [[noreturn]] void refuse_because(std::string_view reason) const;

 private:
  struct Document;
  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path);
  static Json parse(std::string_view text, std::string source, Blame for_syntax, Blame for_values);
  std::string excerpt() const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;  // null if absent
  std::string path_;
};

}  // namespace farspan
