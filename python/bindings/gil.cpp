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

// Before 3.14, an interpreter that is ending unwinds its daemon threads where they ask for the GIL, which
// would abort the process. Wait for the exit instead, as later versions do.
template <class Take>
void take_gil(const Take& take) {
  try {
    take();
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace

GilRelease::~GilRelease() {
  take_gil([&] { PyEval_RestoreThread(state_); });
}

GilAcquire::GilAcquire() {
  take_gil([&] { state_ = PyGILState_Ensure(); });
}

Interrupt signal_check() {
  if (!on_main_thread()) return {};  // handlers run on no other
  return [due = Clock::now() + kSignalInterval]() mutable {
    if (Clock::now() < due) return false;
    const GilAcquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    due = Clock::now() + kSignalInterval;
    return false;
  };
}

}  // namespace farspan::python
