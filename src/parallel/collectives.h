#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/sharding.h"
#include "ops/backend.h"
#include "ops/exchange.h"
#include "parallel/wire.h"

namespace farspan {

// A rank's place among all ranks, and on its host.
struct RankInfo {
  Sharding world{};
  Sharding local{};  // among the ranks of its host
  int64_t host = 0;  // the world rank of its host's first rank
};

// The collective operations. They are an interface so that only farspan-worker links MPI. Every rank makes
// the same calls, from one thread at a time. If the transport fails, the process ends.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual const RankInfo& rank_info() const = 0;
  // Returns whether `holds` is true on every rank. Only this call may be left waiting for long; the others
  // spin.
  virtual bool all(bool holds) = 0;
  // Gives every rank the message of rank 0.
  virtual void broadcast(Message& message) = 0;
  // Returns each rank's message on rank 0, and none on the others.
  virtual std::vector<Message> gather(Message own) = 0;
  // The back end must outlive the exchange.
  virtual std::unique_ptr<Exchange> open_exchange(Backend& backend) = 0;
};

}  // namespace farspan
