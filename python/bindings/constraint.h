#pragma once

#include <cstdint>
#include <memory>

#include "bindings.h"
#include "farspan/sampling.h"

namespace farspan::python {

// Returns a constraint that asks `engine.constraints[key]`, and allows everything once that is gone. It owns
// no Python object, since the engine drops it under a lock that a thread with the GIL may be waiting for. The
// engine outlives its steps.
std::shared_ptr<TokenConstraint> constraint_in(nb::handle engine, int64_t key);

}  // namespace farspan::python
