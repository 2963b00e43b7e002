#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "parallel/ranks/protocol.h"
#include "parallel/ranks/tier_notes.h"

namespace farspan {

// One of several runners. Rank 0 is used like a runner of the whole model, and has the others do as it does.
class Rank final : public Runner {
 public:
  // Within ProcessGroup::together.
  Rank(const Opening& opening, ProcessGroup& process_group);

  // On the others. Returns when rank 0 dismisses them.
  void follow();
  void dismiss();

  bool run(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
           const Watch& watch) override;
  void write_pages(bool all) override;
  // Of all ranks, as of the last `write_pages`.
  DiskReport disk_report() const override;
  std::vector<std::string> take_warnings() override;

  struct Order;

 private:
  RefreshState retire_outdated(const std::vector<int32_t>& tokens) override;
  // `body` is what the order means, beyond its notes.
  bool give(Order order, FunctionRef<void()> body);
  bool carry_out(const Order& order, FunctionRef<void()> body);
  void obey(const Order& order);
  void write_and_report(bool all);

  TierNotes notes_;
  mutable std::mutex report_mutex_;
  DiskReport report_;
  std::vector<std::string> warnings_;
};

}  // namespace farspan
