#pragma once

#include <memory>

#include "engine/service.h"
#include "parallel/ranks/protocol.h"

namespace farspan {

// Returns when all ranks have loaded their shards. They end with the service. Once one of them has died,
// every call that has a result throws.
std::unique_ptr<Service> start_ranks(Opening opening, const Interrupt& interrupt);

}  // namespace farspan
