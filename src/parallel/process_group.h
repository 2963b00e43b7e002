#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/function_ref.h"
#include "parallel/collectives.h"

namespace farspan {

// Ranks that succeed or fail as one. Any of them may throw at any point, and none is left waiting: before
// each collective call they all say whether they are still there, and one that has thrown says no.
class ProcessGroup {
 public:
  explicit ProcessGroup(Collectives& collectives) : collectives_(collectives) {}
  // Returns the group of a process that has no other ranks.
  static ProcessGroup& alone();

  const RankInfo& rank_info() const { return collectives_.rank_info(); }
  int64_t size() const { return rank_info().world.ranks; }
  bool is_leader() const { return rank_info().world.rank == 0; }

  // Runs `body` on every rank. If it throws on any, all throw what the first of those threw. Does not nest.
  void together(FunctionRef<void()> body);
  // Returns when all ranks have reached it. If one never will, it unwinds to `together`.
  void barrier();

  // Returns rank 0's value on every rank.
  template <class T>
  T broadcast(const T& value) {
    Message message = is_leader() ? encode(value) : Message();
    barrier();
    collectives_.broadcast(message);
    return decode<T>(message);
  }
  // Returns every rank's value on rank 0, and none on the others.
  template <class T, class Own>
  std::vector<T> gather(const Own& own) {
    Message message = encode(own);
    barrier();
    std::vector<T> values;
    for (const Message& sent : collectives_.gather(std::move(message))) values.push_back(decode<T>(sent));
    return values;
  }
  template <class T>
  std::vector<T> all_gather(const T& own) {
    return broadcast(gather<T>(own));
  }
  int64_t min(int64_t own) { return std::ranges::min(all_gather(own)); }
  int64_t max(int64_t own) { return std::ranges::max(all_gather(own)); }
  bool all(bool holds) {
    barrier();
    return collectives_.all(holds);
  }

  // Returns null for a single rank. Each call of the exchange starts with a barrier. The back end and this
  // group must outlive it.
  std::unique_ptr<Exchange> open_exchange(Backend& backend);

 private:
  [[noreturn]] void fail_together(const std::exception_ptr& own);

  Collectives& collectives_;
};

}  // namespace farspan
