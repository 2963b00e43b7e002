#include "parallel/ranks/rank.h"

#include <algorithm>
#include <set>
#include <utility>

namespace farspan {

struct Rank::Order {
  enum class Kind : uint8_t { ask, step, write_due, write_all, retire, stop };

  Kind kind = Kind::ask;
  StepPlan plan{};
  std::vector<std::string> tapped{};
  std::vector<SpanQuery> spans{};
  std::vector<TierNote> notes{};
  std::vector<int32_t> retired{};  // a prefix that a refresh has computed
};
FARSPAN_FIELDS(Rank::Order, kind, plan, tapped, spans, notes, retired)
FARSPAN_FIELDS(StepPlan, copies, batch, chunks)
FARSPAN_FIELDS(Batch, tokens, positions, query_starts, block_table, table_width, windows)
FARSPAN_FIELDS(WindowTable, first_rows, pages, width)
FARSPAN_FIELDS(SpanQuery, starts, begin, end)

Rank::Rank(const Opening& opening, ProcessGroup& process_group)
    : Runner(opening.folder, opening.options, opening.model_slice, process_group),
      notes_([this] { return give({}, [] {}); }) {
  if (disk() == nullptr) return;
  use_tiers(notes_);
  write_and_report(false);
}

bool Rank::give(Order order, FunctionRef<void()> body) {
  order.notes = notes_.take();
  process_group().broadcast(order);
  return carry_out(order, body);
}

// Returns whether every rank answered the notes with yes.
bool Rank::carry_out(const Order& order, FunctionRef<void()> body) {
  bool yes = true;
  process_group().together([&] {
    for (const TierNote& note : order.notes) yes &= note.apply(*store().residency());
    if (order.kind == Order::Kind::ask) yes = process_group().all(yes);
    body();
  });
  return yes;
}

void Rank::follow() {
  while (true) {
    const Order order = process_group().broadcast(Order{});
    try {
      carry_out(order, [&] { obey(order); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and decides
    }
    if (order.kind == Order::Kind::stop) return;
  }
}

void Rank::obey(const Order& order) {
  if (order.kind == Order::Kind::write_due || order.kind == Order::Kind::write_all)
    write_and_report(order.kind == Order::Kind::write_all);
  if (order.kind == Order::Kind::retire) Runner::retire_outdated(order.retired);
  if (order.kind != Order::Kind::step) return;
  Hooks hooks;
  if (!order.tapped.empty()) hooks.add(order.tapped, [](const Tap&) { return false; });
  Runner::run(
      order.plan, [](size_t, int64_t, std::span<const float>) {}, [] {}, {hooks.list(), order.spans});
}

void Rank::dismiss() {
  give({Order::Kind::stop}, [] {});
}

bool Rank::run(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
               const Watch& watch) {
  std::set<std::string> tapped;
  for (const auto& hook : watch.hooks) tapped.insert(hook->taps.begin(), hook->taps.end());
  bool patched = false;
  give({Order::Kind::step, plan, {tapped.begin(), tapped.end()}, watch.spans},
       [&] { patched = Runner::run(plan, read, may_stop, watch); });
  return patched;
}

void Rank::write_pages(bool all) {
  if (disk() != nullptr)
    give({all ? Order::Kind::write_all : Order::Kind::write_due}, [&] { write_and_report(all); });
}

RefreshState Rank::retire_outdated(const std::vector<int32_t>& tokens) {
  RefreshState state;
  give({.kind = Order::Kind::retire, .retired = tokens}, [&] { state = Runner::retire_outdated(tokens); });
  return state;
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
