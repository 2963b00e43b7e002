#pragma once

#include <string>

#include "parallel/collectives.h"

namespace farspan {

// Runs one rank from start to end. Rank 0 serves the caller that listens on `socket`, and all return when
// that hangs up.
void run_worker(Collectives& collectives, const std::string& socket);

}  // namespace farspan
