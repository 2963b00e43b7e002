#pragma once

#include <map>
#include <random>
#include <stdexcept>

#include "cache/simulation.h"
#include "core/integers.h"
#include "scheduler/scheduler.h"

namespace farspan {

// Throws, which fails a plain test and a property alike.
inline void ensure(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(claim);
}

// Plays the engine's part on a machine with a made-up clock, and checks every plan.
class Simulation {
 public:
  struct Request {
    std::vector<int32_t> tokens;
    int64_t final_length = 0;  // the last token to be generated is not counted
    int64_t next_output = 0;
    int64_t drafts = 0;  // the last of `tokens`, which are only proposed
  };

  explicit Simulation(const SchedulerOptions& options)
      : scheduler(options),
        flops_per_second(options.flops_per_second),
        options_(options),
        pages_(options.cache),
        windows_(options.cache),
        states_(options.cache) {}

  SequenceId add(const std::vector<int32_t>& prompt, int64_t generated, std::optional<int64_t> output = {}) {
    const int64_t first_output = output.value_or(std::ssize(prompt) - 1);
    scheduler.add(next_id_, prompt, first_output);
    live[next_id_] = {prompt, std::ssize(prompt) + generated - 1, first_output};
    return next_id_++;
  }
  void remove(SequenceId id) {
    scheduler.remove(id);
    live.erase(id);
  }

  StepPlan start_step() {
    StepPlan plan = scheduler.plan();
    ensure(plan.chunks.empty() == live.empty(), "there is work while any request is unfinished");
    ensure(std::ssize(plan.batch.tokens) <= options_.max_step_tokens, "a step keeps its token limit");
    ensure(scheduler.running() <= options_.max_sequences, "no more sequences run than allowed");
    if (runs_ahead) scheduler.plan_ahead(plan);
    pages_.copy(plan.copies);
    pages_.discard(plan.discards.pages);
    states_.discard(plan.discards.slots);
    for (size_t i = 0; i < plan.chunks.size(); ++i) {
      check_batch(plan, i);
      pages_.spoil(table(plan, i), plan.chunks[i].begin, plan.chunks[i].end);
      const std::vector<uint64_t> spoilt(plan.chunks[i].end);
      windows_.write(plan.batch, i, spoilt, plan.chunks[i].begin);
      states_.write(plan.batch, i, spoilt, plan.chunks[i].begin);
    }
    return plan;
  }

  // Returns the time it took.
  double finish_step(const StepPlan& plan) {
    double flops = 0;
    std::vector<std::vector<uint64_t>> rows(plan.chunks.size());
    for (size_t i = 0; i < plan.chunks.size(); ++i) {
      const Chunk& chunk = plan.chunks[i];
      flops += options_.cost.flops(chunk.begin, chunk.end);
      tokens_computed += chunk.end - chunk.begin;
      if (!live.contains(chunk.sequence)) continue;
      rows[i] = rows_of(tokens(chunk));
      pages_.write(table(plan, i), rows[i], chunk.begin);
      windows_.write(plan.batch, i, rows[i], chunk.begin);
      states_.write(plan.batch, i, rows[i], chunk.begin);
    }
    // A pass that runs ahead may be of no use, and must then have harmed no row.
    const Batch& next = plan.next;
    for (size_t i = 0; i < next.tokens.size(); ++i, ++tokens_ahead) {
      ensure(next.positions[i] == plan.chunks[i].end, "the next batch goes on from this one");
      pages_.spoil(std::span(next.block_table).subspan(i * next.table_width, next.table_width),
                   next.positions[i], next.positions[i] + 1);
    }
    scheduler.complete(plan, flops / flops_per_second);
    for (size_t i = 0; i < plan.chunks.size(); ++i) {
      const Chunk& chunk = plan.chunks[i];
      if (!live.contains(chunk.sequence)) continue;
      ensure(pages_.holds(table(plan, i), rows[i]), "a sequence reads its own rows");
      ensure(windows_.holds(plan.batch, i, rows[i], chunk.begin), "and its own windows");
      ensure(states_.holds(plan.batch, i, rows[i], chunk.begin), "and its own state");
      deliver(chunk);
    }
    check_windows_at_rest();
    check_shared_memory();
    return flops / flops_per_second;
  }

  double step() { return finish_step(start_step()); }
  double run_until_done(SequenceId id) {
    double seconds = 0;
    for (int steps = 0; live.contains(id); ++steps) {
      ensure(steps < 100'000, "a request ends");
      seconds += step();
    }
    return seconds;
  }
  void run_all() {
    while (!live.empty()) run_until_done(live.begin()->first);
    ensure(scheduler.page_manager().pages_held() == 0, "all pages come back");
    ensure(scheduler.running() + scheduler.waiting() == 0, "no sequence is left");
    ensure(scheduler.page_manager().states().slots_in_use() <= options_.cache.state.max_snapshots,
           "only snapshots keep slots");
    check_windows_at_rest();
  }

  Scheduler scheduler;
  std::map<SequenceId, Request> live;
  double flops_per_second;
  int64_t tokens_computed = 0;
  int64_t max_drafts = 0;  // after each generated token
  int64_t drafts_kept = 0;
  int64_t drafts_dropped = 0;
  int64_t tokens_reused = 0;
  bool runs_ahead = false;
  int64_t tokens_ahead = 0;

 private:
  static std::span<const PageId> table(const StepPlan& plan, size_t chunk) {
    return std::span(plan.batch.block_table).subspan(chunk * plan.batch.table_width, plan.batch.table_width);
  }
  std::span<const int32_t> tokens(const Chunk& chunk) const {
    return std::span(live.at(chunk.sequence).tokens).first(chunk.end);
  }

  void check_batch(const StepPlan& plan, size_t index) const {
    const Chunk& chunk = plan.chunks[index];
    const Request& request = live.at(chunk.sequence);
    ensure(chunk.begin < chunk.end && chunk.end <= std::ssize(request.tokens), "a chunk has known tokens");
    ensure(chunk.begin <= chunk.first_output, "wanted logits are computed");
    ensure(chunk.first_output == std::min(request.next_output, chunk.end), "logits are asked for once");
    int64_t row = plan.batch.query_starts[index];
    for (int64_t position = chunk.begin; position < chunk.end; ++position, ++row) {
      ensure(plan.batch.positions[row] == position && plan.batch.tokens[row] == request.tokens[position],
             "the batch holds the chunk");
    }
    ensure(row == plan.batch.query_starts[index + 1], "the batch holds nothing else");
  }

  // Between steps, only running sequences and snapshots hold pages, and no more than their next token reads.
  void check_windows_at_rest() const {
    for (size_t pool = 0; pool < options_.cache.windows.size(); ++pool) {
      const Window& window = options_.cache.windows[pool];
      const int64_t rows = window_page_rows(window);
      const int64_t max = scheduler.running() * (ceil_div(window.unit - 1 + window.back, rows) + 1) +
                          options_.cache.window_load.snapshots * ceil_div(window.back, rows);
      ensure(scheduler.page_manager().windows().pages_in_use(pool) <= max,
             "windows stay bounded and leak no page");
    }
  }

  void check_shared_memory() const {
    const StateOptions& state = options_.cache.state;
    if (state.slot_pages == 0 || options_.cache.pages > 64) return;
    const int64_t borrowed =
        std::max<int64_t>(states_.with_memory() - state.reserved_slots, 0) * state.slot_pages;
    ensure(pages_.with_memory() + borrowed <= options_.cache.pages, "pages and slots fit one budget");
  }

  void deliver(const Chunk& chunk) {
    Request& request = live.at(chunk.sequence);
    const int64_t certain = std::ssize(request.tokens) - std::exchange(request.drafts, 0);
    ensure(chunk.drafts == std::max<int64_t>(0, chunk.end - certain), "a chunk counts its drafts");
    const int64_t kept = std::min(draw(chunk.drafts), request.final_length - certain);
    if (chunk.drafts > 0) scheduler.keep_drafts(chunk.sequence, kept);
    request.tokens.resize(certain + kept);
    drafts_kept += kept;
    drafts_dropped += chunk.drafts - kept;

    const int64_t end = chunk.end - chunk.drafts + kept;
    request.next_output = std::max(request.next_output, end);
    if (end == request.final_length) {
      tokens_reused += chunk.reused;
      return remove(chunk.sequence);
    }
    if (end < std::ssize(request.tokens)) return;
    request.tokens.push_back(request.tokens.back());
    scheduler.append(chunk.sequence, request.tokens.back());

    request.drafts = draw(max_drafts);
    for (int64_t i = 0; i < request.drafts; ++i) request.tokens.push_back(static_cast<int32_t>(draw(1)));
    scheduler.propose(chunk.sequence, std::span(request.tokens).last(request.drafts));
  }
  int64_t draw(int64_t max) { return static_cast<int64_t>(random_() % (max + 1)); }

  SchedulerOptions options_;
  SimulatedPages pages_;
  SimulatedWindows windows_;
  SimulatedStates states_;
  std::minstd_rand random_;
  SequenceId next_id_ = 0;
};

inline void run_any_traffic(PageManagerOptions cache) {
  const WindowLoad load{.sequences = pick(1, 6),
                        .step_tokens = pick(0, 3) == 0 ? pick(1, 8) : pick(9, 400),
                        .snapshots = cache.reuse_prefixes ? pick(1, pick(1, 12)) : 0};
  cache.window_load = load;
  Simulation simulation({.cache = cache,
                         .max_sequences = load.sequences,
                         .max_step_tokens = load.step_tokens,
                         .cost = {.flops_per_token = 100, .flops_per_key = 1},
                         .flops_per_second = static_cast<double>(pick(100, 50'000))});
  simulation.max_drafts = pick(0, 1) * pick(1, kMaxDrafts);
  simulation.runs_ahead = pick(0, 1) == 1;
  const int64_t longest = std::min<int64_t>(cache.pages * cache.page_tokens, pick(0, 7) == 0 ? 1500 : 600);
  const auto remove_any = [&] {
    if (simulation.live.empty()) return;
    simulation.remove(std::next(simulation.live.begin(), pick(0, std::ssize(simulation.live) - 1))->first);
  };

  for (int64_t operations = pick(1, 60); operations > 0; --operations) {
    const int64_t kind = pick(0, 9);
    if (kind < 3) {
      const int64_t length = pick(1, pick(1, longest));
      simulation.add(pick_tokens(length), pick(1, std::min<int64_t>(longest - length + 1, 50)),
                     kind == 0 ? pick(0, length - 1) : length - 1);
    } else if (kind == 3) {
      remove_any();
    } else if (kind == 4) {
      simulation.start_step();  // and abandon it
    } else if (kind == 5) {
      const StepPlan plan = simulation.start_step();
      remove_any();
      simulation.finish_step(plan);
    } else {
      simulation.step();
    }
  }
  simulation.run_all();
  RC_CLASSIFY(simulation.scheduler.preemptions() > 0, "with preemption");
  RC_CLASSIFY(simulation.tokens_reused > 0, "with reuse");
  RC_CLASSIFY(simulation.tokens_ahead > 0, "running ahead");
  RC_CLASSIFY(simulation.drafts_kept > 0 && simulation.drafts_dropped > 0, "with drafts");
}

inline PageManagerOptions pick_cache() {
  return {.pages = pick(1, 10), .page_tokens = int64_t{16} << pick(0, 4), .reuse_prefixes = pick(0, 3) > 0};
}

}  // namespace farspan
