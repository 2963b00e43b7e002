#include "farspan/engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "engine/setup.h"
#include "gil.h"
#include "shared_engine.h"

namespace farspan::python {
namespace {

using namespace nb::literals;
using Tokens = std::vector<Token>;
using Logits = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

std::optional<std::string> finish_reason(const Update& update) {
  switch (update.finish_reason) {
    case FinishReason::stop:
      return "stop";
    case FinishReason::length:
      return "length";
    case FinishReason::error:
      return "error";
    default:
      return std::nullopt;
  }
}

nb::dict model_info(const SharedEngine& shared) {
  const ModelInfo info = shared.engine()->info();
  nb::dict fields;
  fields["model_type"] = info.model_type;
  fields["vocab_size"] = info.vocab_size;
  fields["max_model_len"] = info.max_model_len;
  fields["eos_token_ids"] = info.eos_tokens;
  fields["weight_bytes"] = info.weight_bytes;
  fields["kv_cache_dtype"] = info.kv_cache_dtype;
  fields["kv_bytes_per_token"] = info.kv_bytes_per_token;
  fields["kv_capacity_tokens"] = info.kv_capacity_tokens;
  fields["threads"] = info.threads;
  return fields;
}

nb::dict stats(const SharedEngine& shared) {
  const Stats stats = shared.engine()->stats();
  nb::dict kv_bytes;
  kv_bytes["device"] = 0;
  kv_bytes["memory"] = stats.kv_bytes_memory;
  kv_bytes["disk"] = stats.kv_bytes_disk;
  nb::dict fields;
  fields["kv_bytes"] = kv_bytes;
  fields["pages_live"] = stats.pages_live;
  fields["pages_total"] = stats.pages_total;
  fields["running"] = stats.running;
  fields["waiting"] = stats.waiting;
  fields["steps"] = stats.steps;
  fields["preemptions"] = stats.preemptions;
  fields["prompt_tokens"] = stats.prompt_tokens;
  fields["cached_tokens"] = stats.cached_tokens;
  fields["generated_tokens"] = stats.generated_tokens;
  fields["disk_bytes_read"] = stats.disk_bytes_read;
  fields["disk_bytes_written"] = stats.disk_bytes_written;
  fields["disk_damaged_entries"] = stats.disk_damaged_entries;
  fields["disk_failed_writes"] = stats.disk_failed_writes;
  fields["kernels"] = stats.kernels;
  return fields;
}

nb::list take_warnings(const SharedEngine& shared) {
  nb::list warnings;
  for (const std::string& warning : shared.engine()->take_warnings()) warnings.append(readable(warning));
  return warnings;
}

Logits logits(const SharedEngine& shared, const Tokens& tokens, std::optional<int64_t> last) {
  const auto width = static_cast<size_t>(shared.engine()->info().vocab_size);
  const Interrupt interrupt = signal_check();
  auto values = std::make_unique<std::vector<float>>();
  {
    const GilRelease released;
    *values = shared.logits(tokens, last, interrupt);
  }
  const nb::capsule owner(values.get(),
                          [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  std::vector<float>& owned = *values.release();
  return Logits(owned.data(), {owned.size() / width, width}, owner);
}

RequestId submit(Inbox& inbox, const Tokens& prompt, const SamplingParams& params) {
  return inbox.submit(prompt, params);
}

std::vector<Update> collect(Inbox& inbox) {
  const Interrupt interrupt = signal_check();
  const GilRelease released;
  return inbox.collect(interrupt);
}

}  // namespace

void bind_engine(nb::module_& core) {
  nb::class_<EngineOptions>(core, "EngineOptions")
      .def(nb::init())
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("device", &EngineOptions::device)
      .def_rw("threads", &EngineOptions::threads, nb::arg().none())
      .def_rw("max_model_len", &EngineOptions::max_model_len, nb::arg().none())
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens)
      .def_rw("kvcache_block_size", &EngineOptions::kvcache_block_size)
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching)
      .def_rw("kv_cache_dtype", &EngineOptions::kv_cache_dtype)
      .def_rw("kv_memory", &EngineOptions::kv_memory, nb::arg().none())
      .def_rw("kv_dir", &EngineOptions::kv_dir, nb::arg().none())
      .def_rw("kv_disk", &EngineOptions::kv_disk, nb::arg().none())
      .def_rw("hf_overrides", &EngineOptions::hf_overrides)
      .def("validate", &check_options);

  nb::class_<Update>(core, "Update")
      .def_ro("request", &Update::request)
      .def_ro("prompt_tokens_done", &Update::prompt_tokens_done)
      .def_ro("cached_tokens", &Update::cached_tokens)
      .def_ro("token", &Update::token)
      .def_ro("logprobs", &Update::logprobs)
      .def_ro("prompt_logprobs", &Update::prompt_logprobs)
      .def_prop_ro("error", [](const Update& update) { return readable(update.error); })
      .def_prop_ro("finish_reason", &finish_reason);

  nb::class_<SharedEngine>(core, "Engine")
      .def(nb::init<const std::filesystem::path&, const EngineOptions&>(), "folder"_a, "options"_a,
           nb::call_guard<GilRelease>())
      .def("close", &SharedEngine::close, nb::call_guard<GilRelease>())
      .def("info", &model_info)
      .def("stats", &stats)
      .def("take_warnings", &take_warnings)
      .def("logits", &logits, "tokens"_a, "last"_a.none());

  nb::class_<Inbox>(core, "Inbox")
      .def(nb::init<SharedEngine&>(), "engine"_a, nb::keep_alive<1, 2>())
      .def("submit", &submit, "prompt"_a, "params"_a)
      .def("cancel", &Inbox::cancel, "request"_a)
      .def("cancel_all", &Inbox::cancel_all)
      .def("collect", &collect);
}

}  // namespace farspan::python
