#include "inspect/safetensors_writer.h"

#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "core/numbers.h"

namespace farspan {

std::map<std::string, int64_t> write_safetensors(const OutputFile& file, const NamedTensors& tensors,
                                                 const Metadata& metadata) {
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
  const int64_t length = round_up(std::ssize(header), 8);
  header.resize(length, ' ');
  file.write(&length, sizeof(length), 0);
  file.write(header.data(), length, sizeof(length));

  for (const auto& [name, tensor] : tensors) {
    offsets[name] += length + int64_t{sizeof(length)};
    if (tensor.data != nullptr) file.write(tensor.data, tensor.bytes(), offsets[name]);
  }
  return offsets;
}

}  // namespace farspan
