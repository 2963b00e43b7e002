#include "farspan/system.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/cuda/cuda_backend.h"
#include "bindings.h"
#include "farspan/footprint.h"

namespace farspan::python {
namespace {

nb::dict footprint_fields(const std::filesystem::path& folder, std::optional<int64_t> context,
                          const EngineOptions& options) {
  const Footprint found = footprint(folder, context, options);
  nb::list tracks;
  int64_t state_bytes = 0;
  for (const TrackFootprint& track : found.tracks) {
    nb::dict fields;
    fields["name"] = track.name;
    fields["count"] = track.count;
    fields["tokens_per_row"] = track.tokens_per_row;
    fields["bounded"] = track.bounded;
    fields["bytes"] = track.bytes;
    tracks.append(fields);
    if (track.tokens_per_row == 0) state_bytes += track.bytes;
  }
  nb::dict fields;
  fields["model_type"] = found.model_type;
  fields["max_model_len"] = found.max_model_len;
  fields["context"] = found.context;
  fields["kv_cache_dtype"] = found.kv_cache_dtype;
  fields["weight_bytes"] = found.weight_bytes;
  fields["weight_types"] = found.weight_types;
  fields["weight_memory"] = found.weight_memory;
  fields["weights_fit"] = found.weights_fit;
  fields["tracks"] = tracks;
  fields["kv_bytes_per_token"] = found.kv_bytes_per_token;
  fields["state_bytes"] = state_bytes;
  fields["cache_bytes"] = found.cache_bytes;
  fields["cache_budget"] = found.cache_budget;
  fields["kv_capacity_tokens"] = found.kv_capacity_tokens;
  fields["kv_memory_needed"] = found.kv_memory_needed;
  fields["cache_fits"] = found.cache_fits;
  fields["both_fit"] = found.both_fit;
  fields["available_memory"] = found.available_memory;
  fields["tensor_parallel_size"] = found.tensor_parallel_size;
  fields["decode_bytes_sent"] = found.decode_bytes_sent;
  fields["prefill_bytes_sent"] = found.prefill_bytes_sent;
  fields["device"] = found.device;
  fields["device_reason"] = found.device_reason;
  fields["n_cpu_moe"] = found.n_cpu_moe;
  fields["layers"] = found.layers;
  fields["gpu_memory"] = found.gpu_memory;
  fields["gpu_weight_memory"] = found.gpu_weight_memory;
  fields["cache_on_gpu"] = found.cache_on_gpu;
  fields["gpu_shortfall"] = found.gpu_shortfall;
  fields["model_len"] = found.model_len;
  fields["extension"] = found.extension;
  fields["kv_disk_needed"] = found.kv_disk_needed;
  fields["min_kv_memory"] = found.min_kv_memory;
  fields["flops_per_token"] = found.flops_per_token;
  fields["flops_per_key"] = found.flops_per_key;
  return fields;
}

std::optional<nb::dict> token_times(const std::filesystem::path& folder, const EngineOptions& options) {
  const std::optional<TokenTimes> times = estimate_token_times(folder, options);
  if (!times) return std::nullopt;
  nb::dict fields;
  fields["prefill"] = times->prefill;
  fields["prefill_per_key"] = times->prefill_per_key;
  fields["decode"] = times->decode;
  fields["decode_per_key"] = times->decode_per_key;
  return fields;
}

}  // namespace

void bind_system(nb::module_& core) {
  core.def("footprint", &footprint_fields, nb::arg("folder"), nb::arg("context").none(), nb::arg("options"));
  core.def("token_times", &token_times, nb::arg("folder"), nb::arg("options"));
  core.attr("version") = FARSPAN_VERSION;
  core.def("cuda_obstacle", [] { return cuda_obstacle(); });
  core.def("system_info", [] {
    const SystemInfo info = system_info();
    nb::dict fields;
    fields["version"] = info.version;
    fields["arithmetic_version"] = info.arithmetic_version;
    fields["instruction_set"] = info.instruction_set;
    fields["instruction_sets"] = info.instruction_sets;
    fields["threads"] = info.threads;
    fields["available_memory"] = info.available_memory;
    return fields;
  });
}

}  // namespace farspan::python
