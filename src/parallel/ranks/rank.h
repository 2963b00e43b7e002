#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "parallel/ranks/protocol.h"
#include "parallel/ranks/tier_calls.h"

namespace farspan {

// The runner of one tensor-parallel rank. Rank 0 is used like a runner of the whole model, and broadcasts
// each call to the other ranks as a command.
class Rank final : public Runner {
 public:
  // Every rank must construct this within ProcessGroup::together.
  Rank(const Opening& opening, ProcessGroup& process_group);

  // The ranks other than 0 execute commands here, until rank 0 calls `dismiss`.
  void follow();
  void dismiss();

  bool run(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
           const Watch& watch) override;
  void write_pages(bool all) override;
  bool keep(const KeepOrder& order) override;
  // Returns the report of all ranks, as of the last `write_pages`.
  DiskReport disk_report() const override;
  std::vector<std::string> take_warnings() override;

  struct Command;

 private:
  RefreshState retire_outdated(const std::vector<int32_t>& tokens) override;
  // Each rank applies the command's tier calls, and then runs its `body`.
  bool broadcast_and_execute(Command command, FunctionRef<void()> body);
  bool execute(const Command& command, FunctionRef<void()> body);
  void run_as_follower(const Command& command);
  void write_and_report(bool all);

  TierCallQueue tier_calls_;
  mutable std::mutex report_mutex_;
  DiskReport report_;
  std::vector<std::string> warnings_;
};

}  // namespace farspan
