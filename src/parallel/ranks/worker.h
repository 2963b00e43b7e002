#pragma once

#include <string>

#include "parallel/collectives.h"

namespace farspan {

// The life of one rank. Rank 0 serves the caller that listens on `socket`, and all return when that hangs up.
void run_worker(Collectives& collectives, const std::string& socket);

}  // namespace farspan
