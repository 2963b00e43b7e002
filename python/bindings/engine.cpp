#include "farspan/engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "core/error.h"
#include "core/function_ref.h"
#include "engine/engine_access.h"
#include "gil.h"
#include "shared_engine.h"

namespace farspan::python {
namespace {

using namespace nb::literals;
using Tokens = std::vector<Token>;
using Floats = nb::ndarray<nb::numpy, float, nb::ndim<1>>;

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

void open_engine(SharedEngine* self, const std::filesystem::path& folder, const EngineOptions& options,
                 int64_t overrun_tokens) {
  const Interrupt interrupt = signal_check();
  const GilRelease released;
  new (self) SharedEngine(EngineAccess::open(folder, options, {.overrun_tokens = overrun_tokens}, interrupt));
}

nb::dict model_info(const SharedEngine& shared) {
  const ModelInfo info = shared.engine()->info();
  nb::dict fields;
  fields["model_type"] = info.model_type;
  fields["vocab_size"] = info.vocab_size;
  fields["layers"] = info.layers;
  fields["heads"] = info.heads;
  fields["max_model_len"] = info.max_model_len;
  fields["eos_token_ids"] = info.eos_tokens;
  fields["weight_bytes"] = info.weight_bytes;
  fields["kv_cache_dtype"] = info.kv_cache_dtype;
  fields["kv_bytes_per_token"] = info.kv_bytes_per_token;
  fields["kv_capacity_tokens"] = info.kv_capacity_tokens;
  fields["threads"] = info.threads;
  fields["device"] = info.device;
  fields["device_reason"] = info.device_reason;
  fields["n_cpu_moe"] = info.n_cpu_moe;
  fields["tensor_parallel_size"] = info.tensor_parallel_size;
  fields["quantization"] = info.quantization;
  fields["weight_types"] = info.weight_types;
  return fields;
}

nb::dict stats(const SharedEngine& shared) {
  const Stats stats = shared.engine()->stats();
  nb::dict kv_bytes;
  kv_bytes["device"] = stats.kv_bytes_device;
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
  fields["drafted_tokens"] = stats.drafted_tokens;
  fields["accepted_drafts"] = stats.accepted_drafts;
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

// Calls `compute` without the GIL, and hands its result to NumPy.
Floats rows_of(const SharedEngine& shared,
               FunctionRef<std::vector<float>(Engine&, const Interrupt&)> compute) {
  const Interrupt interrupt = signal_check();
  auto values = std::make_unique<std::vector<float>>();
  {
    const GilRelease released;
    *values = compute(*shared.engine(), shared.or_closed(interrupt));
  }
  const nb::capsule owner(values.get(),
                          [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  std::vector<float>& owned = *values.release();
  return Floats(owned.data(), {owned.size()}, owner);
}

Floats logits(const SharedEngine& shared, const Tokens& tokens, std::optional<int64_t> last) {
  return rows_of(shared, [&](Engine& engine, const Interrupt& interrupt) {
    return engine.logits(tokens, last, interrupt);
  });
}

Floats attention_mass(const SharedEngine& shared, const Tokens& tokens, const std::vector<int32_t>& starts,
                      int64_t last) {
  return rows_of(shared, [&](Engine& engine, const Interrupt& interrupt) {
    return engine.attention_mass(tokens, starts, last, interrupt);
  });
}

// Returns a copy that Python owns.
template <class T>
nb::object array_of(const T* data, const Shape& shape) {
  std::array<size_t, Shape::kMaxRank> extents{};
  for (int axis = 0; axis < shape.rank(); ++axis) extents[axis] = shape[axis];
  return nb::ndarray<nb::numpy, T>(const_cast<T*>(data), shape.rank(), extents.data())
      .cast(nb::rv_policy::copy);
}

// The function lives in the engine's `hooks`, where Python's collector sees it; the engine outlives its
// steps. It is given copies, and returns None or the new value, dense and of the same shape and dtype.
HookId add_hook(nb::pointer_and_handle<SharedEngine> self, const std::string& pattern, int64_t key) {
  return self.p->engine()->add_hook(pattern, [engine = self.h, key](const Tap& tap) {
    const GilAcquire gil;
    const nb::object function = engine.attr("hooks").attr("get")(key);
    if (function.is_none()) return false;
    const Tensor& value = tap.value;
    const nb::object patch = function(readable(tap.name),
                                      value.dtype == DType::f32 ? array_of(value.at<float>(), value.shape)
                                                                : array_of(value.at<int32_t>(), value.shape),
                                      array_of(tap.positions.data(), {value.shape[0]}),
                                      array_of(tap.requests.data(), {value.shape[0]}));
    if (patch.is_none()) return false;
    const auto array = nb::cast<nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>(patch);
    FARSPAN_INVARIANT(array.nbytes() == static_cast<size_t>(value.bytes()));
    std::memcpy(value.data, array.data(), array.nbytes());
    return true;
  });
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
  nb::enum_<Failure>(core, "Failure")
      .value("none", Failure::none)
      .value("cache", Failure::cache)
      .value("non_finite", Failure::non_finite)
      .value("no_token", Failure::no_token);

  nb::class_<Update>(core, "Update")
      .def_ro("request", &Update::request)
      .def_ro("prompt_tokens_done", &Update::prompt_tokens_done)
      .def_ro("cached_tokens", &Update::cached_tokens)
      .def_ro("token", &Update::token)
      .def_ro("logprobs", &Update::logprobs)
      .def_ro("prompt_logprobs", &Update::prompt_logprobs)
      .def_ro("failure", &Update::failure)
      .def_prop_ro("attention",
                   [](const Update& update) {
                     return nb::bytes(update.attention.data(), update.attention.size() * sizeof(float));
                   })
      .def_prop_ro("error", [](const Update& update) { return readable(update.error); })
      .def_prop_ro("finish_reason", &finish_reason);

  nb::class_<SharedEngine>(core, "Engine", nb::dynamic_attr())
      .def("__init__", &open_engine, "folder"_a, "options"_a, "overrun_tokens"_a)
      .def("close", &SharedEngine::close, nb::call_guard<GilRelease>())
      .def("info", &model_info)
      .def("stats", &stats)
      .def("take_warnings", &take_warnings)
      .def("logits", &logits, "tokens"_a, "last"_a.none())
      .def("attention_mass", &attention_mass)
      .def("taps", [](const SharedEngine& shared,
                      const std::string& pattern) { return shared.engine()->taps(pattern); })
      .def("add_hook", &add_hook)
      .def("remove_hook",
           [](const SharedEngine& shared, HookId hook) { shared.engine()->remove_hook(hook); });

  nb::class_<Inbox>(core, "Inbox")
      .def(nb::init<const SharedEngine&>(), "engine"_a, nb::keep_alive<1, 2>())
      .def("submit", &submit, "prompt"_a, "params"_a)
      .def("cancel", &Inbox::cancel, "request"_a)
      .def("cancel_all", &Inbox::cancel_all)
      .def("collect", &collect);
}

}  // namespace farspan::python
