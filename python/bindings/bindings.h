#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace farspan::python {

namespace nb = nanobind;

// A message may quote a path or a damaged file, and so need not be UTF-8.
inline nb::object readable(std::string_view message) {
  return nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
}

// One file for each; python/farspan/_core.pyi states what they add.
void bind_cache_folder(nb::module_& core);
void bind_checkpoint(nb::module_& core);
void bind_engine(nb::module_& core);
void bind_inspection(nb::module_& core);
void bind_kernels(nb::module_& core);
void bind_options(nb::module_& core);
void bind_sampling(nb::module_& core);
void bind_system(nb::module_& core);

}  // namespace farspan::python
