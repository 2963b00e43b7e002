#include "farspan/cache_folder.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "gil.h"

namespace farspan::python {
namespace {

nb::list as_list(const std::vector<CachedModel>& cached) {
  nb::list models;
  for (const CachedModel& model : cached) {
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
    fields["outdated"] = model.outdated;
    models.append(fields);
  }
  return models;
}

nb::list list_models(const std::filesystem::path& kv_dir) { return as_list(list_cache(kv_dir)); }

nb::dict refresh(const std::filesystem::path& folder, const EngineOptions& options,
                 const nb::callable& progress) {
  const Interrupt interrupt = signal_check();
  const RefreshProgress report = [&](int64_t done, int64_t total) {
    const GilAcquire held;
    progress(done, total);
  };
  RefreshedCache refreshed;
  {
    const GilRelease released;
    refreshed = refresh_cache(folder, options, report, interrupt);
  }
  nb::list failures;
  for (const std::string& failure : refreshed.failures) failures.append(readable(failure));
  nb::dict fields;
  fields["tokens"] = refreshed.tokens;
  fields["files_removed"] = refreshed.files_removed;
  fields["bytes_removed"] = refreshed.bytes_removed;
  fields["failures"] = failures;
  fields["others"] = as_list(refreshed.others);
  return fields;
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
  core.def("refresh_cache", &refresh, nb::arg("folder"), nb::arg("options"), nb::arg("progress"));
}

}  // namespace farspan::python
