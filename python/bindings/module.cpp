#include <exception>
#include <filesystem>
#include <stdexcept>
#include <string_view>

#include "bindings.h"
#include "farspan/error.h"
#include "parallel/dispatcher.h"

namespace farspan::python {
namespace {

void set_error(PyObject* type, std::string_view message) { PyErr_SetObject(type, readable(message).ptr()); }

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::invalid_argument& error) {
    set_error(PyExc_ValueError, error.what());
  } catch (const FileError& error) {
    set_error(PyExc_OSError, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    set_error(PyExc_OSError, error.what());
  }
}

}  // namespace
}  // namespace farspan::python

NB_MODULE(_core, core) {
  using namespace farspan::python;
  // A daemon thread may well hold an engine when the interpreter ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  const nb::exception<farspan::RanksGone> ranks_gone(core, "RanksGone", PyExc_RuntimeError);
  bind_system(core);
  bind_checkpoint(core);
  bind_sampling(core);
  bind_options(core);
  bind_engine(core);
  bind_kernels(core);
  bind_cache_folder(core);
  bind_inspection(core);
}
