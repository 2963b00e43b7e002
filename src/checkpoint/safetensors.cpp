#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>
#include <utility>

#include "checkpoint/json.h"
#include "core/error.h"

namespace farspan {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kMaxCount = int64_t{1} << 50;  // the most values in a tensor, or bytes in a file

// DeepSeek stores pairs of FP4 values as I8.
constexpr std::array<std::pair<std::string_view, DType>, 9> kFormats{{{"F32", DType::f32},
                                                                      {"F8_E4M3", DType::e4m3},
                                                                      {"F8_E8M0", DType::e8m0},
                                                                      {"I8", DType::e2m1x2},
                                                                      {"F16", DType::f16},
                                                                      {"BF16", DType::bf16},
                                                                      {"I32", DType::i32},
                                                                      {"I64", DType::i64},
                                                                      {"U8", DType::u8}}};

std::optional<DType> dtype_named(std::string_view format) {
  for (const auto& [name, dtype] : kFormats) {
    if (name == format) return dtype;
  }
  return std::nullopt;
}

// The header and the data that follows it.
std::pair<std::string_view, std::string_view> split(std::string_view file, const std::string& path) {
  uint64_t length = 0;
  if (file.size() < sizeof(length)) {
    refuse_file("{}: the file is cut off: it has {} bytes", path, file.size());
  }
  std::memcpy(&length, file.data(), sizeof(length));
  file.remove_prefix(sizeof(length));
  if (length > kMaxJsonBytes) {
    refuse_file(
        "{}: not a safetensors file, or a damaged one: its header claims {} bytes, over the limit of {}",
        path, length, kMaxJsonBytes);
  }
  if (length > file.size()) {
    refuse_file("{}: the file is cut off: its header claims {} bytes, and {} follow", path, length,
                file.size());
  }
  return {file.substr(0, length), file.substr(length)};
}

// Reads a tensor's entry in the header. `size` is the length of its data_offsets.
StoredTensor describe(const Json& entry, int64_t size) {
  StoredTensor tensor;
  tensor.format = entry["dtype"].string();
  tensor.dtype = dtype_named(tensor.format);
  const Json shape = entry["shape"];
  if (!shape) shape.refuse_as_not("a list");
  int64_t product = 1;  // the product of the extents that are not zero
  for (const Json& item : shape.items()) {
    const int64_t extent = tensor.extents.emplace_back(item.integer(0, kMaxCount));
    if (extent > kMaxCount / product) shape.refuse_because("no file holds so many values");
    product *= std::max<int64_t>(extent, 1);
  }
  tensor.elements = std::ranges::count(tensor.extents, 0) > 0 ? 0 : product;

  // A value of an unknown format takes at least a bit.
  if (tensor.dtype ? tensor.elements * size_of(*tensor.dtype) != size : tensor.elements > 8 * size) {
    shape.refuse_because(
        text("so many {} values do not take the {} bytes of its data_offsets", tensor.format, size));
  }
  return tensor;
}

struct Span {
  int64_t begin;
  int64_t end;
  const std::string* name;
};

void check_tiling(std::vector<Span> spans, int64_t data_bytes, const std::string& path) {
  std::ranges::sort(spans, {}, [](const Span& span) { return std::tie(span.begin, span.end); });
  const Span* last = nullptr;
  int64_t covered = 0;
  for (const Span& span : spans) {
    if (last != nullptr && span.begin < covered) {
      refuse_file("{}: header: the data_offsets of {} and {} overlap", path, *last->name, *span.name);
    }
    if (span.begin > covered) {
      refuse_file("{}: header: the data_offsets leave a gap of {} bytes before {}", path,
                  span.begin - covered, *span.name);
    }
    last = &span;
    covered = span.end;
  }
  if (covered < data_bytes) {
    refuse_file("{}: header: the data_offsets cover {} bytes, but the file has {}", path, covered,
                data_bytes);
  }
}

}  // namespace

std::string_view format_of(DType dtype) {
  const auto* found = std::ranges::find(kFormats, dtype, &std::pair<std::string_view, DType>::second);
  FARSPAN_INVARIANT(found != kFormats.end());
  return found->first;
}

Json SafetensorsFile::metadata() const {
  return Json::parse(header_, path_ + ": header", Json::Blame::file)["__metadata__"];
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path, std::shared_ptr<const MappedFile> mapping)
    : TensorFile(std::move(mapping)), path_(path.string()) {
  const auto [json, data] = split(mapping_->bytes(), path.string());
  header_ = json;
  const Json header = Json::parse(json, path.string() + ": header", Json::Blame::file);
  const std::vector<std::string> names = header.keys();
  std::vector<Span> spans;
  for (const std::string& name : names) {
    if (name == "__metadata__") continue;
    const Json entry = header[name];
    const std::vector<Json> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2) entry["data_offsets"].refuse_as_not("a list of two integers");
    const int64_t begin = offsets[0].integer(0, kMaxCount);
    const int64_t end = offsets[1].integer(begin, kMaxCount);
    StoredTensor tensor = describe(entry, end - begin);
    if (end > std::ssize(data)) {
      refuse_file("{}: the file is cut off: the data_offsets of {} end at byte {}, and there are {}",
                  path.string(), name, end, data.size());
    }
    tensor.bytes = data.substr(begin, end - begin);
    tensors_.emplace(name, std::move(tensor));
    spans.push_back({begin, end, &name});
  }
  check_tiling(std::move(spans), std::ssize(data), path.string());
  mapping_->release(json.data(), json.size());
}

}  // namespace farspan
