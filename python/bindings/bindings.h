#pragma once

#include <nanobind/nanobind.h>

namespace farspan::python {

namespace nb = nanobind;

// One file for each; python/farspan/_core.pyi states what they add.
void bind_engine(nb::module_& core);
void bind_kernels(nb::module_& core);
void bind_sampling(nb::module_& core);
void bind_system(nb::module_& core);

}  // namespace farspan::python
