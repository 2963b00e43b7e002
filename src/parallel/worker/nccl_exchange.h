#pragma once

#include <memory>

#include "backends/cuda/cuda_backend.h"
#include "parallel/collectives.h"

namespace farspan {

// Every rank calls it, each with a GPU of its own. In a build without NCCL, no_nccl.cpp refuses.
std::unique_ptr<Exchange> open_nccl(Collectives& collectives, CudaBackend& backend);

}  // namespace farspan
