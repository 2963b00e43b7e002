#include "plan/options.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "plan/machine.h"

namespace farspan::python {
namespace {

// In Python, None stands for empty JSON and for an empty command.
nb::object default_of(const Option& option) {
  if (option.kind == Option::Kind::json || option.kind == Option::Kind::command) return nb::none();
  const EngineOptions defaults;
  return std::visit([&](auto member) { return nb::cast(defaults.*member); }, option.member);
}

const char* kind_of(const Option& option) {
  constexpr std::array kNames{"boolean",  "integer", "count",  "power_of_two", "size",
                              "fraction", "choice",  "folder", "json",         "command"};
  return kNames.at(static_cast<size_t>(option.kind));
}

std::vector<std::string> choices_of(const Option& option) {
  std::vector<std::string> names(option.choices.begin(), option.choices.end());
  std::erase(names, "");
  return names;
}

}  // namespace

void bind_options(nb::module_& core) {
  nb::class_<Option>(core, "Option")
      .def_ro("name", &Option::name)
      .def_prop_ro("kind", &kind_of)
      .def_prop_ro("default", &default_of)
      .def_prop_ro("choices", &choices_of)
      .def_ro("for_gpu", &Option::for_gpu)
      .def_prop_ro("in_disk_key", [](const Option& option) { return option.disk_key != Option::DiskKey::no; })
      .def_ro("metavar", &Option::metavar)
      .def_ro("help", &Option::help);
  core.def("options", [] { return std::vector(kOptions.begin(), kOptions.end()); });

  nb::class_<EngineOptions> options(core, "EngineOptions");
  options.def(nb::init()).def("validate", &check_options);
  for (const Option& option : kOptions)
    std::visit([&](auto member) { options.def_rw(option.name, member, nb::arg().none()); }, option.member);
}

}  // namespace farspan::python
