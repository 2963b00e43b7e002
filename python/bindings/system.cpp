#include "farspan/system.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace farspan::python {

void bind_system(nb::module_& core) {
  core.attr("version") = FARSPAN_VERSION;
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
