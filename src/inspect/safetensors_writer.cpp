#include "inspect/safetensors_writer.h"

#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "core/integers.h"
#include "inspect/trace_format.h"

namespace farspan {
namespace {

struct Layout {
  std::string header;
  std::map<std::string, int64_t> offsets;  // each tensor's offset from the header's end
};

Layout layout_of(const NamedTensors& tensors, const Metadata& metadata) {
  std::string header = R"({"__metadata__":{)";
  for (const auto& [key, value] : metadata)
    header += text("{}{}:{}", header.back() == '{' ? "" : ",", Json::quote(key), Json::quote(value));
  header += '}';

  // The widest values come first, which aligns them all.
  std::map<std::string, int64_t> offsets;
  int64_t end = 0;
  for (const int64_t size : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != size) continue;
      require(tensor.is_dense(), "{}: expected a contiguous tensor", name);
      header += text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", Json::quote(name),
                     format_of(tensor.dtype), tensor.shape.str(), end, end + tensor.bytes());
      offsets[name] = end;
      end += tensor.bytes();
    }
  }
  header += '}';
  header.resize(round_up(std::ssize(header), 8), ' ');
  return {header, offsets};
}

// A port may copy our metadata, but other writers spell and order a header differently.
bool is_own_file(const std::filesystem::path& path, std::string_view format) try {
  const SafetensorsFile file(path);
  const Json stated = file.metadata();
  Metadata metadata;
  for (const std::string& key : stated.keys()) metadata[key] = stated[key].string();
  if (!metadata.contains("format") || metadata.at("format") != format) return false;
  NamedTensors tensors;
  for (const auto& [name, stored] : file.tensors()) {
    if (!stored.dtype || stored.extents.size() > Shape::kMaxRank) return false;
    tensors[name] = Tensor::dense(nullptr, *stored.dtype, Shape(stored.extents));
  }
  return file.mapping().bytes().substr(sizeof(int64_t)).starts_with(layout_of(tensors, metadata).header);
} catch (const FileError&) {
  return false;
}

}  // namespace

OutputPolicy safetensors_policy(std::string_view format) {
  const bool is_vectors = format == kVectorsFormat;
  return {!is_vectors, [is_vectors, format = std::string(format)](const std::filesystem::path& path) {
            if (is_vacant(path) || is_own_file(path, format)) return;
            refuse_file(
                "{}: will not be replaced, since it is not {} that Farspan wrote; choose another path, or "
                "remove it",
                path.string(), is_vectors ? "a kernel vector" : "a trace");
          }};
}

std::map<std::string, int64_t> write_safetensors(const OutputFile& file, const NamedTensors& tensors,
                                                 const Metadata& metadata) {
  auto [header, offsets] = layout_of(tensors, metadata);
  const int64_t length = std::ssize(header);
  file.write(&length, sizeof(length), 0);
  file.write(header.data(), length, sizeof(length));

  for (const auto& [name, tensor] : tensors) {
    offsets[name] += length + int64_t{sizeof(length)};
    if (tensor.data != nullptr) file.write(tensor.data, tensor.bytes(), offsets[name]);
  }
  return offsets;
}

}  // namespace farspan
