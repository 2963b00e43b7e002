#include "parallel/ranks/rank.h"

#include <algorithm>
#include <set>
#include <utility>

namespace farspan {

struct Rank::Command {
  enum class Kind : uint8_t { ask, step, write_due, write_all, retire, keep, stop };

  Kind kind = Kind::ask;
  StepPlan plan{};
  std::vector<std::string> tapped{};
  std::vector<SpanQuery> spans{};
  std::vector<TierCall> tier_calls{};
  std::vector<int32_t> retired{};  // a prefix that a refresh has computed
  KeepOrder kept{};
};
FARSPAN_FIELDS(Rank::Command, kind, plan, tapped, spans, tier_calls, retired, kept)
FARSPAN_FIELDS(StepPlan, copies, batch, chunks, next, discards)
FARSPAN_FIELDS(Discards, pages, slots)
FARSPAN_FIELDS(Batch, tokens, positions, query_starts, block_table, table_width, windows, states)
FARSPAN_FIELDS(StateTable, moves, snapshots)
FARSPAN_FIELDS(WindowTable, first_rows, pages, width)
FARSPAN_FIELDS(SpanQuery, starts, begin, end, heads)

Rank::Rank(const Opening& opening, ProcessGroup& process_group)
    : Runner(opening.folder, opening.options, opening.model_slice, process_group),
      tier_calls_([this] { return broadcast_and_execute({}, [] {}); }) {
  if (disk() == nullptr) return;
  use_tiers(tier_calls_);
  write_and_report(false);
}

bool Rank::broadcast_and_execute(Command command, FunctionRef<void()> body) {
  command.tier_calls = tier_calls_.take();
  process_group().broadcast(command);
  return execute(command, body);
}

// Returns whether every rank answered the tier calls with yes.
bool Rank::execute(const Command& command, FunctionRef<void()> body) {
  bool yes = true;
  process_group().together([&] {
    for (const TierCall& call : command.tier_calls) yes &= call.apply(*store().residency());
    if (command.kind == Command::Kind::ask) yes = process_group().all(yes);
    body();
  });
  return yes;
}

void Rank::follow() {
  while (true) {
    const Command command = process_group().broadcast(Command{});
    try {
      execute(command, [&] { run_as_follower(command); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and decides
    }
    if (command.kind == Command::Kind::stop) return;
  }
}

void Rank::run_as_follower(const Command& command) {
  if (command.kind == Command::Kind::write_due || command.kind == Command::Kind::write_all)
    write_and_report(command.kind == Command::Kind::write_all);
  if (command.kind == Command::Kind::retire) Runner::retire_outdated(command.retired);
  if (command.kind == Command::Kind::keep) Runner::keep(command.kept);
  if (command.kind != Command::Kind::step) return;
  Hooks hooks;
  if (!command.tapped.empty()) hooks.add(command.tapped, [](const Tap&) { return false; });
  Runner::run(command.plan, {}, [] {}, {hooks.list(), command.spans});
}

void Rank::dismiss() {
  broadcast_and_execute({Command::Kind::stop}, [] {});
}

bool Rank::run(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
               const Watch& watch) {
  std::set<std::string> tapped;
  for (const auto& hook : watch.hooks) tapped.insert(hook->taps.begin(), hook->taps.end());
  bool patched = false;
  broadcast_and_execute({Command::Kind::step, plan, {tapped.begin(), tapped.end()}, watch.spans},
                        [&] { patched = Runner::run(plan, readers, may_stop, watch); });
  return patched;
}

void Rank::write_pages(bool all) {
  if (disk() != nullptr)
    broadcast_and_execute({all ? Command::Kind::write_all : Command::Kind::write_due},
                          [&] { write_and_report(all); });
}

RefreshState Rank::retire_outdated(const std::vector<int32_t>& tokens) {
  RefreshState state;
  broadcast_and_execute({.kind = Command::Kind::retire, .retired = tokens},
                        [&] { state = Runner::retire_outdated(tokens); });
  return state;
}

bool Rank::keep(const KeepOrder& order) {
  bool is_stored = false;
  broadcast_and_execute({.kind = Command::Kind::keep, .kept = order},
                        [&] { is_stored = Runner::keep(order); });
  return is_stored;
}

void Rank::write_and_report(bool all) {
  Runner::write_pages(all);
  using Report = std::pair<DiskReport, std::vector<std::string>>;
  const std::vector<Report> reports =
      process_group().gather<Report>(Report(Runner::disk_report(), Runner::take_warnings()));
  const std::scoped_lock lock(report_mutex_);
  report_ = {};
  for (const auto& [report, warnings] : reports) {
    report_.folder_bytes = std::max(report_.folder_bytes, report.folder_bytes);
    for (const auto counter : {&DiskCounters::bytes_read, &DiskCounters::bytes_written,
                               &DiskCounters::damaged, &DiskCounters::failed_writes})
      report_.counters.*counter += report.counters.*counter;
    // Ranks that share a folder share its faults.
    for (const std::string& warning : warnings) {
      if (warnings_.size() < DiskTier::kMaxWarnings && std::ranges::count(warnings_, warning) == 0)
        warnings_.push_back(warning);
    }
  }
}

DiskReport Rank::disk_report() const {
  const std::scoped_lock lock(report_mutex_);
  return report_;
}

std::vector<std::string> Rank::take_warnings() {
  const std::scoped_lock lock(report_mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace farspan
