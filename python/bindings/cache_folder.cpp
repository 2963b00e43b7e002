#include "farspan/cache_folder.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.h"

namespace farspan::python {
namespace {

nb::list list_models(const std::filesystem::path& kv_dir) {
  nb::list models;
  for (const CachedModel& model : list_cache(kv_dir)) {
    nb::list prefixes;
    for (const CachedPrefix& prefix : model.prefixes) {
      nb::dict fields;
      fields["tokens"] = prefix.tokens;
      fields["last_used"] = prefix.last_used;
      prefixes.append(fields);
    }
    nb::dict fields;
    fields["key"] = model.key;
    fields["label"] = readable(model.label);
    fields["files"] = model.files;
    fields["bytes"] = model.bytes;
    fields["tokens"] = model.tokens;
    fields["prefixes"] = prefixes;
    models.append(fields);
  }
  return models;
}

nb::dict clear(const std::filesystem::path& kv_dir) {
  const ClearedCache cleared = clear_cache(kv_dir);
  nb::dict fields;
  fields["files"] = cleared.files;
  fields["bytes"] = cleared.bytes;
  fields["files_kept"] = cleared.files_kept;
  return fields;
}

}  // namespace

void bind_cache_folder(nb::module_& core) {
  core.def("list_cache", &list_models, nb::arg("kv_dir"));
  core.def("clear_cache", &clear, nb::arg("kv_dir"));
}

}  // namespace farspan::python
