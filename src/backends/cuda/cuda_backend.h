#pragma once

// The only header of this folder that others include. In a build without CUDA, backends/no_cuda.cpp defines
// it.

#include <memory>
#include <string>

#include "ops/backend.h"

namespace farspan {

struct CudaOptions {
  int gpu = 0;
  bool exact = false;  // float32 throughout, off the tensor cores
};

class CudaBackend : public Backend {
 public:
  // Queues later work on a caller's cudaStream_t, after all the work so far. Null is the default stream.
  virtual void use_stream(void* stream) = 0;
};

// Why this build cannot run on that GPU. Empty if it can.
std::string cuda_obstacle(int gpu = 0);
// Refuses with that reason.
std::unique_ptr<CudaBackend> make_cuda_backend(const CudaOptions& options);

}  // namespace farspan
