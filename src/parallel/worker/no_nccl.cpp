#include "core/error.h"
#include "parallel/worker/nccl_exchange.h"

namespace farspan {

std::unique_ptr<Exchange> open_nccl(Collectives& /*collectives*/, CudaBackend& /*backend*/) {
  refuse(
      "tensor_parallel_size on GPUs needs NCCL, which this build lacks; install it (libnccl-dev), and then "
      "Farspan again");
}

}  // namespace farspan
