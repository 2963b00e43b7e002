#pragma once

#include <memory>

#include "parallel/collectives.h"

namespace farspan {

// Once for a process. Its destructor leaves MPI, on the same thread.
std::unique_ptr<Collectives> join_mpi();

}  // namespace farspan
