// Times steps over a cache that is mostly on the disk, by turns with the same steps over one in memory. Both
// are filled with made-up rows, and the file cache is emptied before each step. Prints a line of JSON for
// each depth. With SIDES as "tiered" there is no cache in memory, so the peak memory is that of the other.

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <future>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

#include "filled_cache.h"
#include "program.h"

namespace farspan::bench {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void empty_file_cache(const Folder& folder) {
  for (const Folder::Entry& entry : folder.list()) {
    const File file(folder.path_of(entry.name), O_RDONLY);
    fdatasync(file.descriptor());
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

// Returns the bytes a second of reading whole files with nothing else to do.
double read_rate(const Folder& folder, int readers, int flags) {
  constexpr int64_t kTransfer = 4 << 20;
  const std::vector<Folder::Entry> entries = folder.list();
  std::atomic<size_t> next = 0;
  std::atomic<int64_t> bytes = 0;
  const auto read_files = [&] {
    const Reservation buffer(kTransfer);
    for (size_t i = next++; i < entries.size(); i = next++) {
      const File file(folder.path_of(entries[i].name), O_RDONLY | flags);
      for (int64_t got = kTransfer; got == kTransfer; bytes += got)
        got = read(file.descriptor(), buffer.data(), kTransfer);
    }
  };
  empty_file_cache(folder);
  const Clock::time_point start = Clock::now();
  std::vector<std::future<void>> process_group(readers);
  for (std::future<void>& reader : process_group) reader = std::async(std::launch::async, read_files);
  for (std::future<void>& reader : process_group) reader.get();
  return static_cast<double>(bytes) / seconds_since(start);
}

double best_read_rate(const Folder& folder) {
  double best = 0;
  for (const int readers : {1, 4, 8}) {
    for (const int flags : {0, O_DIRECT}) best = std::max(best, read_rate(folder, readers, flags));
  }
  return best;
}

class Side {
 public:
  Side(const fs::path& model, const EngineOptions& options)
      : runner_(model, options), scheduler_(with_whole_steps(runner_.scheduler_options())) {}

  void fill(std::span<const int32_t> tokens) {
    scheduler_.remove(kId);
    fill_cache(runner_, scheduler_, kId, tokens);
    if (Residency* residency = runner_.store().residency()) residency->write_all();
  }

  // Runs the last `count` tokens in as few steps as the budget allows. Returns the seconds.
  double compute(std::span<const int32_t> tokens, int64_t count) {
    extend(scheduler_, kId, tokens, std::ssize(tokens) - count);
    double seconds = 0;
    for (StepPlan plan = scheduler_.plan(); !plan.chunks.empty(); plan = scheduler_.plan()) {
      if (runner_.disk() != nullptr) empty_file_cache(runner_.disk()->folder());
      const Clock::time_point start = Clock::now();
      Residency* residency = runner_.store().residency();
      if (residency != nullptr) residency->write_due();  // beside the step, as in an engine
      runner_.pass(plan, [&](Pass& pass) { keep_logits(pass, runner_.model().forward(pass)); });
      scheduler_.complete(plan, 0);
      seconds += seconds_since(start);
    }
    return seconds;
  }

  const Runner& runner() const { return runner_; }
  const std::vector<float>& last_logits() const { return logits_; }

 private:
  static constexpr SequenceId kId = 0;

  static SchedulerOptions with_whole_steps(SchedulerOptions options) {
    options.step_seconds = 1e9;
    return options;
  }
  void keep_logits(Pass& pass, const Tensor& state) {
    const Tensor logits =
        runner_.model().logits(pass.ops, state.slice(0, state.shape[0] - 1, state.shape[0]));
    logits_.assign(logits.at<float>(), logits.at<float>() + logits.shape[1]);
  }

  Runner runner_;
  Scheduler scheduler_;
  std::vector<float> logits_;
};

void run(std::span<char*> arguments) {
  require(arguments.size() >= 9,
          "usage: bench_deep_tiers MODEL KV_DIR KV_CACHE_DTYPE MIB THREADS TOKENS ROUNDS SIDES DEPTH...");
  const std::string_view sides = arguments[7];
  require(sides == "both" || sides == "tiered", "SIDES must be both or tiered, got {}", sides);
  const int tokens = positive("TOKENS", arguments[5]);
  const int rounds = positive("ROUNDS", arguments[6]);
  EngineOptions options{.threads = positive("THREADS", arguments[4]), .kv_cache_dtype = arguments[2]};
  std::optional<Side> resident;
  if (sides == "both") resident.emplace(arguments[0], options);
  options.kv_memory = int64_t{positive("MIB", arguments[3])} << 20;
  options.kv_dir = arguments[1];
  Side tiered(arguments[0], options);
  const DiskTier& disk = *tiered.runner().disk();
  std::mt19937 random;
  std::vector<int32_t> context;
  const auto grow = [&](int64_t length) {
    while (std::ssize(context) < length)
      context.push_back(static_cast<int32_t>(random() % tiered.runner().info().vocab_size));
  };
  for (const char* depth : arguments.subspan(8)) {
    grow(positive("DEPTH", depth));
    if (resident) resident->fill(context);
    tiered.fill(context);
    nlohmann::json record{{"depth", context.size()},
                          {"cache_bytes", context.size() * tiered.runner().info().kv_bytes_per_token},
                          {"same_bits", true}};
    for (int round = 0; round < rounds; ++round) {
      grow(std::ssize(context) + tokens);
      const int64_t read_before = disk.counters().bytes_read;
      if (resident) record["resident_seconds"].push_back(resident->compute(context, tokens));
      record["tiered_seconds"].push_back(tiered.compute(context, tokens));
      record["bytes_read"].push_back(disk.counters().bytes_read - read_before);
      if (resident && resident->last_logits() != tiered.last_logits()) record["same_bits"] = false;
    }
    record["disk_rate"] = resident && tokens == 1 ? best_read_rate(disk.folder()) : 0;
    fmt::print("{}\n", record.dump());
  }
}

}  // namespace
}  // namespace farspan::bench

int main(int argc, char** argv) { return farspan::bench::run_program(argc, argv, farspan::bench::run); }
