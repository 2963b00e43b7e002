#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "farspan/trace.h"
#include "gil.h"
#include "inspect/diff.h"
#include "inspect/raw_check.h"
#include "inspect/replay.h"
#include "inspect/safetensors_writer.h"
#include "shared_engine.h"

namespace farspan::python {
namespace {

using nb::literals::operator""_a;
using std::filesystem::path;
using Released = nb::call_guard<GilRelease>;

// Keeps its engine, even if the LLM is closed first.
struct OpenTrace {
  OpenTrace(const SharedEngine& shared, const path& file, const std::string& pattern)
      : engine(shared.engine()), trace(std::in_place, *engine, file, pattern) {}

  void close() {
    if (trace) trace->close();
    trace.reset();
    engine.reset();
  }

  std::shared_ptr<Engine> engine;
  std::optional<Trace> trace;
};

nb::dict replay_scope(const path& folder, const EngineOptions& engine, const ReplayOptions& options) {
  const ReplayScope scope(folder, engine, options);
  nb::dict fields;
  fields["taps"] = scope.taps;
  fields["vocab_size"] = scope.vocab_size;
  fields["layers"] = scope.layer_range.layers;
  fields["last_feed_forward"] = scope.layer_range.last_feed_forward;
  fields["head"] = scope.layer_range.head;
  return fields;
}

void run_replay(const path& folder, const EngineOptions& engine, const ReplayOptions& options,
                const std::vector<Token>& tokens, const path& output, const nb::callable& on_progress) {
  const Interrupt interrupt = signal_check();
  const auto report = [&](int64_t done) {
    const GilAcquire gil;
    on_progress(done);
  };
  const GilRelease released;
  replay(folder, engine, options, tokens, output, report, interrupt);
}

nb::dict coord_fields(const Coord& place, const Finding& finding, const TokenRows& rows) {
  const auto listed = [&](const std::vector<int32_t>& list) -> std::optional<int64_t> {
    return finding.by_token && place.row < std::ssize(list) ? std::optional(list[place.row]) : std::nullopt;
  };
  nb::dict fields;
  fields["request"] = listed(rows.requests).value_or(0);
  fields["position"] = listed(rows.positions).value_or(place.row);
  fields["token_id"] = listed(rows.tokens);
  fields["head"] = finding.difference.heads > 1 ? std::optional(place.head) : std::nullopt;
  return fields;
}

// In the order of Verdict.
constexpr std::array kVerdictNames{"ok", "unclear", "differs", "not finite", "inherited"};

nb::dict finding_fields(const Finding& finding, const TokenRows& rows) {
  const Difference& difference = finding.difference;
  nb::dict fields;
  fields["tap"] = readable(finding.tap);
  fields["verdict"] = kVerdictNames.at(static_cast<size_t>(finding.verdict));
  fields["agrees"] = finding.verdict == Verdict::ok;
  fields["parts_at"] =
      finding.parts_at ? nb::object(coord_fields(*finding.parts_at, finding, rows)) : nb::none();
  fields["cause"] = finding.cause.empty() ? nb::none() : readable(finding.cause);
  fields["profile"] = finding.profile;
  fields["profile_rows"] = finding.column_rows;
  if (difference.choices > 0) {
    fields["choices"] = difference.choices;
    fields["overlap"] = 1 - difference.overall();
    return fields;
  }
  nb::dict where = coord_fields(difference.max_error_at, finding, rows);
  where["channel"] = difference.max_error_at.channel;
  fields["relative_l2"] = difference.relative_l2;
  fields["max_error"] = difference.max_error;
  fields["max_error_at"] = where;
  fields["error_over_peak"] = difference.max_error > 0 ? difference.max_error / difference.peak : 0;
  fields["mean_error"] = difference.mean_error;
  fields["nans"] = std::vector{difference.nans_a, difference.nans_b};
  fields["typical_error"] = difference.typical;
  fields["typical_allowed"] = finding.allowance.typical;
  fields["worst_error"] = difference.worst;
  fields["worst_allowed"] = finding.allowance.worst;
  return fields;
}

template <class Compare>
nb::dict report_of(const Compare& compare) {
  const Report report = [&] {
    const GilRelease released;
    return compare();
  }();
  nb::list taps;
  for (const Finding& finding : report.findings) taps.append(finding_fields(finding, report.rows));
  nb::list notes;
  for (const std::string& note : report.notes) notes.append(readable(note));
  nb::dict fields;
  fields["precision"] = report.precision;
  fields["taps"] = taps;
  fields["notes"] = notes;
  fields["uncompared"] = report.uncompared;
  fields["positions"] = report.rows.positions;
  return fields;
}

}  // namespace

void bind_inspection(nb::module_& core) {
  nb::class_<OpenTrace>(core, "Trace")
      .def(nb::init<const SharedEngine&, const path&, const std::string&>())
      .def("close", &OpenTrace::close, Released());
  nb::class_<ReplayOptions>(core, "ReplayOptions")
      .def(nb::init())
      .def_rw("taps", &ReplayOptions::taps)
      .def_rw("layers", &ReplayOptions::layers)
      .def_rw("raw", &ReplayOptions::raw)
      .def_rw("decode", &ReplayOptions::decode)
      .def_rw("start_position", &ReplayOptions::start_position)
      .def_rw("round", &ReplayOptions::round);
  core.def("replay_scope", &replay_scope);
  core.def("check_replay_output", &check_replay_output, Released());
  core.def("replay", &run_replay);
  core.def(
      "diff",
      [](const path& a, const path& b, std::optional<int64_t> layer, const std::string& precision,
         bool partial) { return report_of([&] {
                           return diff(a, b, {layer, precision, partial});
                         }); },
      "a"_a, "b"_a, "layer"_a.none(), "precision"_a, "partial"_a);
  core.def(
      "check_raw",
      [](const path& folder, std::optional<int64_t> start_position, bool partial) {
        return report_of([&] { return check_raw(folder, {start_position, partial}); });
      },
      "folder"_a, "start_position"_a.none(), "partial"_a);
  core.def("check_tensors_output", [](const path& destination, const std::string& format) {
    const OutputFile trial(destination, safetensors_policy(format));
  });
  core.def(
      "save_tensors",
      [](const path& destination, const NamedTensors& tensors, const Metadata& metadata) {
        OutputFile file(destination, safetensors_policy(metadata.at("format")));
        write_safetensors(file, tensors, metadata);
        file.commit();
      },
      Released());
}

}  // namespace farspan::python
