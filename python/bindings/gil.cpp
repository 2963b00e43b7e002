#include "gil.h"

#include <unistd.h>

#include <chrono>

namespace farspan::python {
namespace {

using Clock = std::chrono::steady_clock;

// Taking the GIL from a busy thread costs 5 ms, which is too much to pay at every layer.
constexpr std::chrono::milliseconds kSignalInterval{100};

bool on_main_thread() {
  const nb::object ident = nb::module_::import_("threading").attr("main_thread")().attr("ident");
  return nb::cast<unsigned long>(ident) == PyThread_get_thread_ident();
}

}  // namespace

GilRelease::~GilRelease() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Before 3.14, an interpreter that is ending unwinds its daemon threads here, which would abort the
    // process. Wait for the exit instead, as later versions do.
    while (true) pause();
  }
}

Interrupt signal_check() {
  if (!on_main_thread()) return {};  // handlers run on no other
  return [due = Clock::now() + kSignalInterval]() mutable {
    if (Clock::now() < due) return false;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    due = Clock::now() + kSignalInterval;
    return false;
  };
}

}  // namespace farspan::python
