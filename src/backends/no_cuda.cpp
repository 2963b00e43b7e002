#include "backends/cuda/cuda_backend.h"
#include "core/error.h"

namespace farspan {

std::string cuda_obstacle(int /*gpu*/) {
  return "this build has no CUDA back end; install with CMAKE_ARGS=-DFARSPAN_CUDA=ON, which needs nvcc";
}

std::unique_ptr<CudaBackend> make_cuda_backend(const CudaOptions& options) {
  refuse("cannot use CUDA: {}", cuda_obstacle(options.gpu));
}

PageRules cuda_page_rules() { refuse("cannot use CUDA: {}", cuda_obstacle()); }

bool cuda_is_capturing(int /*gpu*/, void* /*stream*/) { return false; }

}  // namespace farspan
