#include "farspan/cache_folder.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine/engine_access.h"
#include "gil.h"
#include "shared_engine.h"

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

nb::list documents(const std::filesystem::path& kv_dir) {
  nb::list documents;
  for (const CachedDocument& document : list_documents(kv_dir)) {
    nb::dict fields;
    fields["id"] = document.id;
    fields["kept"] = document.kept;
    fields["key"] = document.key;
    fields["model_path"] =
        document.model_path.empty() ? nb::none() : nb::cast(std::filesystem::path(document.model_path));
    fields["tokens"] = document.tokens;
    fields["stored_tokens"] = document.stored_tokens;
    fields["bytes"] = document.bytes;
    fields["last_used"] = document.last_used;
    fields["first_tokens"] = document.first_tokens;
    documents.append(fields);
  }
  return documents;
}

nb::dict as_dict(const ClearedCache& cleared) {
  nb::dict fields;
  fields["files"] = cleared.files;
  fields["bytes"] = cleared.bytes;
  fields["files_kept"] = cleared.files_kept;
  return fields;
}

nb::dict clear(const std::filesystem::path& kv_dir, bool documents_too) {
  return as_dict(clear_cache(kv_dir, documents_too ? KeptDocuments::go : KeptDocuments::stay));
}

nb::dict remove_one(const std::filesystem::path& kv_dir, const std::string& id,
                    const std::vector<std::vector<Token>>& texts) {
  return as_dict(remove_document(kv_dir, id, texts));
}

bool keep(const SharedEngine& shared, const std::string& id, const std::vector<Token>& prefix,
          const std::string& cache_salt, bool sync) {
  const GilRelease released;
  return EngineAccess::service_of(*shared.engine()).keep({id, prefix, sync}, cache_salt);
}

}  // namespace

void bind_cache_folder(nb::module_& core) {
  core.def("list_cache", &list_models, nb::arg("kv_dir"));
  core.def("list_documents", &documents, nb::arg("kv_dir"));
  core.def("clear_cache", &clear, nb::arg("kv_dir"), nb::arg("documents_too") = false);
  core.def("remove_document", &remove_one, nb::arg("kv_dir"), nb::arg("id"), nb::arg("texts"));
  core.def("keep_document", &keep, nb::arg("engine"), nb::arg("id"), nb::arg("prefix"), nb::arg("cache_salt"),
           nb::arg("sync"));
  core.def("refresh_cache", &refresh, nb::arg("folder"), nb::arg("options"), nb::arg("progress"));
}

}  // namespace farspan::python
