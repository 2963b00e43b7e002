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

// Where a rank sits.
struct RankInfo {
  Sharding world{};
  Sharding local{};  // among the ranks that share its memory
  int64_t host = 0;  // the first of those
};

// What MPI does for us, so that only farspan-worker links it. Every rank makes the same calls, from one
// thread at a time. If the transport fails, the process ends.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual const RankInfo& rank_info() const = 0;
  // Whether it holds on every rank. Only this call may be left waiting for long; the others spin.
  virtual bool all(bool holds) = 0;
  // From rank 0.
  virtual void broadcast(Message& message) = 0;
  // To rank 0, by rank. Empty on the others.
  virtual std::vector<Message> gather(Message own) = 0;
  // The back end outlives it.
  virtual std::unique_ptr<Exchange> open_exchange(Backend& backend) = 0;
};

}  // namespace farspan
