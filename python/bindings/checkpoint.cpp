#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include <type_traits>

#include "bindings.h"
#include "checkpoint/config.h"
#include "checkpoint/gguf/parts.h"

namespace farspan::python {
namespace {

nb::object object_of(const GgufValue::Item& item) {
  return std::visit(
      [](const auto& value) {
        if constexpr (std::is_same_v<decltype(value), const std::string_view&>) {
          return readable(value);
        } else {
          return nb::cast(value);
        }
      },
      item);
}

nb::dict gguf_metadata(const std::filesystem::path& path, const std::string& prefix) {
  const Shard shard(gguf_parts(path).front(), 1, Shard::parse<GgufFile>);  // it outlasts a cut of the file
  nb::dict metadata;
  for (const auto& [key, value] : static_cast<const GgufFile&>(shard.file()).keys()) {
    if (!key.starts_with(prefix)) continue;
    nb::list items;
    value.for_each([&](const GgufValue::Item& item) { items.append(object_of(item)); });
    metadata[readable(key)] = value.is_list ? nb::object(items) : nb::object(items[0]);
  }
  return metadata;
}

std::string model_config(const std::filesystem::path& model, const std::string& overrides) {
  const Config config = Config::load(model, overrides);
  return config.as_json(read_eos_tokens(model, config));
}

}  // namespace

void bind_checkpoint(nb::module_& core) {
  core.def("gguf_metadata", &gguf_metadata, nb::arg("path"), nb::arg("prefix") = "");
  core.def("model_config", &model_config, nb::arg("path"), nb::arg("overrides") = "");
}

}  // namespace farspan::python
