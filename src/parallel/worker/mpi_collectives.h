#pragma once

#include <memory>

#include "parallel/collectives.h"

namespace farspan {

// A process may call this once. The result's destructor finalises MPI, on the same thread.
std::unique_ptr<Collectives> join_mpi();

}  // namespace farspan
