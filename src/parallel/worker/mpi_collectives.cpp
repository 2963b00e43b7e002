// No result is checked: on any error, MPI's default handler ends every rank.

#include "parallel/worker/mpi_collectives.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <utility>

#include "core/error.h"
#include "parallel/worker/nccl_exchange.h"

namespace farspan {
namespace {

using namespace std::chrono_literals;

Sharding sharding_in(MPI_Comm group) {
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(group, &rank);
  MPI_Comm_size(group, &ranks);
  return {rank, ranks};
}

// MPI's own wait spins, and a rank may be idle for days. This wait sleeps, and is late by at most a sixteenth
// of its length.
void wait_patiently(MPI_Request& request) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    waited < 5ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, 5ms));
  }
}

// MPI counts in ints.
void in_pieces(Message& message, FunctionRef<void(std::byte*, int)> move) {
  constexpr size_t kPiece = size_t{1} << 30;
  for (size_t first = 0; first < message.size(); first += kPiece)
    move(message.data() + first, static_cast<int>(std::min(kPiece, message.size() - first)));
}

class MpiExchange final : public Exchange {
 public:
  Sharding sharding() const override { return sharding_; }
  void all_gather(const float* own, float* all, int64_t count) override {
    const bool in_place = own == all + sharding_.rank * count;
    MPI_Allgather(in_place ? MPI_IN_PLACE : own, narrowed(count), MPI_FLOAT, all, narrowed(count), MPI_FLOAT,
                  MPI_COMM_WORLD);
  }
  void all_to_all(const float* from, float* to, int64_t count) override {
    MPI_Alltoall(from, narrowed(count), MPI_FLOAT, to, narrowed(count), MPI_FLOAT, MPI_COMM_WORLD);
  }

 private:
  static int narrowed(int64_t count) {
    require(count <= std::numeric_limits<int>::max(),
            "a step is too large for MPI; lower max_num_batched_tokens");
    return static_cast<int>(count);
  }

  Sharding sharding_ = sharding_in(MPI_COMM_WORLD);
};

class Mpi final : public Collectives {
 public:
  Mpi() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    FARSPAN_INVARIANT(provided >= MPI_THREAD_SERIALIZED);
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    rank_info_ = {sharding_in(MPI_COMM_WORLD), sharding_in(host)};
    MPI_Allreduce(&rank_info_.world.rank, &rank_info_.host, 1, MPI_INT64_T, MPI_MIN, host);
    MPI_Comm_free(&host);
  }
  ~Mpi() override { MPI_Finalize(); }
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;

  const RankInfo& rank_info() const override { return rank_info_; }

  bool all(bool holds) override {
    int own = holds ? 1 : 0;
    int everywhere = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(&own, &everywhere, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD, &request);
    wait_patiently(request);
    return everywhere != 0;  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): it knows only MPI_Wait
  }

  void broadcast(Message& message) noexcept override {
    uint64_t size = message.size();
    MPI_Bcast(&size, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    message.resize(size);
    in_pieces(message,
              [](std::byte* data, int bytes) { MPI_Bcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD); });
  }

  // Like broadcast, it ends the process if memory runs out midway, where the others could not be told.
  std::vector<Message> gather(Message own) noexcept override {
    const uint64_t size = own.size();
    std::vector<uint64_t> sizes(rank_info_.world.ranks);
    MPI_Gather(&size, 1, MPI_UINT64_T, sizes.data(), 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    if (rank_info_.world.rank > 0) {
      in_pieces(own,
                [](std::byte* data, int bytes) { MPI_Send(data, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD); });
      return {};
    }
    std::vector<Message> messages;
    messages.push_back(std::move(own));
    for (int rank = 1; rank < rank_info_.world.ranks; ++rank) {
      in_pieces(messages.emplace_back(sizes[rank]), [&](std::byte* data, int bytes) {
        MPI_Recv(data, bytes, MPI_BYTE, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      });
    }
    return messages;
  }

  std::unique_ptr<Exchange> open_exchange(Backend& backend) override {
    if (backend.device() != nullptr) return open_nccl(*this, static_cast<CudaBackend&>(backend));
    return std::make_unique<MpiExchange>();
  }

 private:
  RankInfo rank_info_;
};

}  // namespace

std::unique_ptr<Collectives> join_mpi() { return std::make_unique<Mpi>(); }

}  // namespace farspan
