#include "farspan/sampling.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "constraint.h"
#include "sampling/fields.h"

namespace farspan::python {
namespace {

template <class T>
void bind_field(nb::class_<SamplingParams>& params, const char* name, T SamplingParams::*member) {
  if constexpr (requires(T value) { value.has_value(); }) {
    params.def_rw(name, member, nb::arg().none());
  } else {
    params.def_rw(name, member);
  }
}

}  // namespace

void bind_sampling(nb::module_& core) {
  nb::class_<SamplingParams> params(core, "SamplingParams");
  params.def(nb::init()).def("validate", &SamplingParams::validate);
  params.def("constrain", [](SamplingParams& self, nb::handle engine, int64_t key) {
    self.constraint = constraint_in(engine, key);
  });
  std::apply([&](const auto&... field) { (bind_field(params, field.first, field.second), ...); },
             kSamplingFields);
}

}  // namespace farspan::python
