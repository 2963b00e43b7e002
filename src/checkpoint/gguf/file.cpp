#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "checkpoint/gguf/tensor_types.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

static_assert(std::endian::native == std::endian::little, "only little-endian GGUF files are read");

constexpr uint64_t kMaxAxes = 4;
constexpr uint64_t kMaxCount = uint64_t{1} << 50;  // the most values in a tensor, or bytes in a file
constexpr int64_t kDefaultAlignment = 32;
constexpr int64_t kMaxAlignment = int64_t{1} << 30;
constexpr size_t kMaxPrintable = 100;

enum class ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, list, u64, i64, f64 };
// The size of a value of each type. For a string it is the least.
constexpr std::array<uint64_t, 13> kValueBytes{1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

// Reads a header from left to right, and never past its end.
class Cursor {
 public:
  Cursor(std::string_view bytes, std::string source) : bytes_(bytes), source_(std::move(source)) {}

  size_t position() const { return position_; }
  std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }
  // Messages name this as what was being read.
  void enter(std::string place) { place_ = std::move(place); }

  [[noreturn]] void refuse_damage(std::string_view problem) const {
    refuse_file("{}: the header is damaged: {} {}", source_, place_, problem);
  }

  void require_room(uint64_t count) const {
    if (count > kMaxGgufHeaderBytes - position_) {
      refuse_damage(
          text("claims {} bytes, which takes the header over the limit of {}", count, kMaxGgufHeaderBytes));
    }
    if (count > bytes_.size() - position_)
      refuse_file("{}: the file is cut off: it ends at byte {}, within {}", source_, bytes_.size(), place_);
  }

  std::string_view take(uint64_t count) {
    require_room(count);
    position_ += count;
    return since(position_ - count);
  }

  template <class T>
  T read() {
    T value{};
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  template <class T = uint64_t>
  uint64_t count(std::string_view things, uint64_t limit) {
    const uint64_t claimed = read<T>();
    if (claimed > limit) refuse_damage(text("claims {} {}, over the limit of {}", claimed, things, limit));
    return claimed;
  }

  std::string_view string() { return take(read<uint64_t>()); }
  std::string_view name() { return take(count("bytes for its name", kMaxGgufNameBytes)); }

 private:
  std::string_view bytes_;
  std::string source_;
  std::string place_ = "the header";
  size_t position_ = 0;
};

GgufValue::Item read_item(Cursor& cursor, ValueType type) {
  using enum ValueType;
  switch (type) {
    case u8:
      return int64_t{cursor.read<uint8_t>()};
    case i8:
      return int64_t{cursor.read<int8_t>()};
    case u16:
      return int64_t{cursor.read<uint16_t>()};
    case i16:
      return int64_t{cursor.read<int16_t>()};
    case u32:
      return int64_t{cursor.read<uint32_t>()};
    case i32:
      return int64_t{cursor.read<int32_t>()};
    case i64:
      return cursor.read<int64_t>();
    case u64: {
      const auto value = cursor.read<uint64_t>();
      return std::in_range<int64_t>(value) ? GgufValue::Item(static_cast<int64_t>(value)) : value;
    }
    case f32:
      return cursor.read<float>();
    case f64:
      return cursor.read<double>();
    case boolean:
      return cursor.read<uint8_t>() != 0;
    default:
      return cursor.string();
  }
}

void check_magic(std::string_view file, const std::string& path) {
  const std::string_view magic = file.substr(0, 4);
  if (magic == "GGUF") return;
  if (std::string_view("GGUF").starts_with(magic))
    refuse_file("{}: the file is cut off: it has {} bytes", path, file.size());
  if (magic == "lmgg" || magic == "fmgg" || magic == "tjgg")
    refuse_file("{}: the file is in GGML's old format, which is not read; use a GGUF file", path);
  refuse_file("{}: expected a model's folder or a GGUF file, but this file begins with '{}'", path,
              printable(file.substr(0, 16)));
}

void check_version(uint32_t version, const std::string& path) {
  if (version == 2 || version == 3) return;
  if (version != 0 && version % 65536 == 0)
    refuse_file("{}: the file is big-endian; only little-endian GGUF files are read", path);
  refuse_file("{}: the file has GGUF version {}; only versions 2 and 3 are read", path, version);
}

// `items` counts those of all lists so far.
GgufValue read_value(Cursor& cursor, uint64_t& items) {
  constexpr auto kList = static_cast<uint32_t>(ValueType::list);
  GgufValue value{.type = cursor.read<uint32_t>(), .bytes = {}};
  if (value.type == kList) {
    value.is_list = true;
    value.type = cursor.read<uint32_t>();
    if (value.type == kList) cursor.refuse_damage("is a list of lists");
    value.count = static_cast<int64_t>(cursor.count("items", kMaxGgufItems));
    items += value.count;
    if (items > kMaxGgufItems)
      cursor.refuse_damage(text("takes the items of all lists over the limit of {}", kMaxGgufItems));
  }
  if (value.type >= kValueBytes.size()) cursor.refuse_damage(text("has the unknown type {}", value.type));
  const size_t start = cursor.position();
  if (static_cast<ValueType>(value.type) == ValueType::string) {
    for (int64_t i = 0; i < value.count; ++i) cursor.string();
  } else {
    cursor.take(value.count * kValueBytes[value.type]);
  }
  value.bytes = cursor.since(start);
  return value;
}

// Where a tensor lies in the data, which follows the header.
struct Span {
  int64_t begin = 0;
  int64_t size = 0;
  TensorFile::Tensors::value_type* entry = nullptr;
};

Span read_tensor(Cursor& cursor, TensorFile::Tensors& tensors, const std::string& path) {
  const auto [entry, is_new] = tensors.try_emplace(std::string(cursor.name()));
  const std::string name = printable(entry->first);
  cursor.enter(text("tensor {}", name));
  if (!is_new) cursor.refuse_damage("is there twice");
  StoredTensor& tensor = entry->second;
  tensor.elements = 1;
  for (uint64_t axes = cursor.count<uint32_t>("axes", kMaxAxes); axes > 0; --axes) {
    const auto extent = cursor.read<uint64_t>();
    if (extent == 0) cursor.refuse_damage("has an empty axis");
    if (extent > kMaxCount / tensor.elements)
      cursor.refuse_damage(text("has more values than the limit of {}", kMaxCount));
    tensor.elements *= *tensor.extents.insert(tensor.extents.begin(), static_cast<int64_t>(extent));
  }
  if (tensor.extents.empty()) tensor.extents.push_back(1);

  const auto id = cursor.read<uint32_t>();
  const std::optional<GgmlType> type = ggml_type(id);
  if (!type) refuse_file("{}: tensor {} has type {}", path, name, describe_foreign_type(id));
  if (tensor.extents.back() % type->values != 0) {
    cursor.refuse_damage(text("has rows of {} values, but a block of {} has {}", tensor.extents.back(),
                              type->name, type->values));
  }
  tensor.format = type->name;
  tensor.dtype = type->dtype;
  tensor.blocks = type->blocks;
  return {static_cast<int64_t>(cursor.count("bytes before it", kMaxCount)),
          tensor.elements / type->values * type->bytes, &*entry};
}

// Each tensor begins at the first multiple of the alignment after the one before it.
void check_tiling(std::vector<Span>& spans, int64_t alignment, Cursor& cursor) {
  std::ranges::stable_sort(spans, {}, &Span::begin);
  int64_t expected = 0;
  for (const Span& span : spans) {
    if (span.begin != expected) {
      cursor.enter(text("tensor {}", printable(span.entry->first)));
      cursor.refuse_damage(text("has the offset {}, but those before it end at {}", span.begin, expected));
    }
    expected = round_up(span.begin + span.size, alignment);
  }
}

}  // namespace

void GgufValue::for_each(FunctionRef<void(const Item&)> visit) const {
  // Its lengths are checked again, since the file may have been written to.
  Cursor cursor(bytes, "a GGUF file that has changed");
  for (int64_t i = 0; i < count; ++i) visit(read_item(cursor, static_cast<ValueType>(type)));
}

GgufFile::GgufFile(std::filesystem::path path, std::shared_ptr<const MappedFile> mapping)
    : TensorFile(std::move(mapping)), path_(std::move(path)) {
  const std::string_view file = mapping_->bytes();
  const std::string source = path_.string();
  check_magic(file, source);
  Cursor cursor(file, source);
  cursor.take(4);
  check_version(cursor.read<uint32_t>(), source);
  cursor.enter("its start");
  const uint64_t tensors = cursor.count("tensors", kMaxGgufTensors);
  const uint64_t keys = cursor.count("keys", kMaxGgufKeys);

  uint64_t items = 0;
  for (uint64_t i = 0; i < keys; ++i) {
    cursor.enter(text("key {} of {}", i + 1, keys));
    const std::string_view key = cursor.name();
    cursor.enter(text("key {}", printable(key)));
    if (!keys_.emplace(key, read_value(cursor, items)).second) cursor.refuse_damage("is there twice");
  }
  const int64_t alignment = integer("general.alignment").value_or(kDefaultAlignment);
  if (alignment > kMaxAlignment || alignment < 1 || !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    cursor.enter("key general.alignment");
    cursor.refuse_damage(text("must be a power of two up to {}, got {}", kMaxAlignment, alignment));
  }

  std::vector<Span> spans;
  for (uint64_t i = 0; i < tensors; ++i) {
    cursor.enter(text("tensor {} of {}", i + 1, tensors));
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): the file may not hold so many
    spans.push_back(read_tensor(cursor, tensors_, source));
  }
  header_ = cursor.since(0);
  check_tiling(spans, alignment, cursor);

  const int64_t start = round_up(std::ssize(header_), alignment);
  const int64_t end = spans.empty() ? 0 : start + spans.back().begin + spans.back().size;
  if (end > std::ssize(file))
    refuse_file("{}: the file is cut off: it has {} bytes, and its tensors need {}", source, file.size(),
                end);
  for (const Span& span : spans) span.entry->second.bytes = file.substr(start + span.begin, span.size);
}

template <class T>
std::optional<T> GgufFile::value(std::string_view key, std::string_view expected) const {
  const auto found = keys_.find(key);
  if (found == keys_.end()) return std::nullopt;
  const std::optional<T> item = found->second.as<T>();
  if (!item) refuse_file("{}: key {} must be {}", path_.string(), key, expected);
  return item;
}

std::optional<int64_t> GgufFile::integer(std::string_view key) const {
  return value<int64_t>(key, "an integer below 2^63");
}

std::optional<std::string_view> GgufFile::string(std::string_view key) const {
  return value<std::string_view>(key, "a string");
}

std::string printable(std::string_view name) {
  std::string shown;
  for (const char letter : name.substr(0, kMaxPrintable)) {
    shown += ' ' <= letter && letter <= '~' ? std::string(1, letter)
                                            : text("\\x{:02x}", unsigned{static_cast<uint8_t>(letter)});
  }
  return name.size() > kMaxPrintable ? shown + "..." : shown;
}

}  // namespace farspan
