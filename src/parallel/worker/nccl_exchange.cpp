#include "parallel/worker/nccl_exchange.h"

#include <nccl.h>

#include <cstdio>
#include <cstdlib>

namespace farspan {
namespace {

// The other ranks would wait for this one for ever, so it ends, and the launcher ends them.
void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  std::fprintf(stderr, "farspan-worker: %s: %s: %s\n", call, ncclGetErrorString(result),
               ncclGetLastError(nullptr));
  std::_Exit(1);
}

// Its calls go on the stream of the back end's ops, and so into their graphs.
class NcclExchange final : public Exchange {
 public:
  NcclExchange(Collectives& collectives, CudaBackend& backend)
      : backend_(backend), sharding_(collectives.rank_info().world) {
    ncclUniqueId id{};
    if (sharding_.rank == 0) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    Message message = encode(id);
    collectives.broadcast(message);
    backend.device()->enter([&] {
      check_nccl(ncclCommInitRank(&group_, static_cast<int>(sharding_.ranks), decode<ncclUniqueId>(message),
                                  static_cast<int>(sharding_.rank)),
                 "ncclCommInitRank");
    });
  }
  // Nothing is in flight, and unlike ncclCommDestroy this waits for no other rank.
  ~NcclExchange() override { ncclCommAbort(group_); }
  NcclExchange(const NcclExchange&) = delete;
  NcclExchange& operator=(const NcclExchange&) = delete;

  Sharding sharding() const override { return sharding_; }
  void all_gather(const float* own, float* all, int64_t count) override {
    check_nccl(ncclAllGather(own, all, count, ncclFloat32, group_, stream()), "ncclAllGather");
  }
  void all_to_all(const float* from, float* to, int64_t count) override {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    for (int peer = 0; peer < sharding_.ranks; ++peer) {
      check_nccl(ncclSend(from + peer * count, count, ncclFloat32, peer, group_, stream()), "ncclSend");
      check_nccl(ncclRecv(to + peer * count, count, ncclFloat32, peer, group_, stream()), "ncclRecv");
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

 private:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(backend_.current_stream()); }

  CudaBackend& backend_;
  Sharding sharding_;
  ncclComm_t group_ = nullptr;
};

}  // namespace

std::unique_ptr<Exchange> open_nccl(Collectives& collectives, CudaBackend& backend) {
  return std::make_unique<NcclExchange>(collectives, backend);
}

}  // namespace farspan
