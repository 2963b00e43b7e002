// Times a model's steps after a cache of made-up rows, and prints a line of JSON for each depth: the seconds
// of every step, by the tap at which each stretch of it ends, summed over the layers.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "filled_cache.h"
#include "program.h"

namespace farspan::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Stretches = std::map<std::string_view, double>;

// These are enough for the round that warms up to reach nearly every expert.
constexpr int kDecodesInRound = 16;
// The pause lets the threads of another depth's back end stop spinning.
constexpr std::chrono::milliseconds kPause{20};

SchedulerOptions for_whole_steps(const Runner& runner, int64_t tokens) {
  SchedulerOptions options = runner.scheduler_options();
  options.step_seconds = 1e9;
  // A single layer gets less scratch than a whole model would. Only windows are sized by that limit.
  if (runner.layout().windows.empty()) options.max_step_tokens = std::max(options.max_step_tokens, tokens);
  require(tokens <= options.max_step_tokens, "TOKENS must be at most {} for this model, got {}",
          options.max_step_tokens, tokens);
  return options;
}

// One sequence, in an engine of its own, and its steps of `tokens` tokens.
class DeepSequence {
 public:
  DeepSequence(const std::filesystem::path& folder, int threads, int64_t tokens, int64_t depth)
      : runner_(folder, {.threads = threads, .kv_cache_dtype = "fp8"}),
        scheduler_(for_whole_steps(runner_, tokens)),
        tokens_(tokens),
        depth_(depth) {
    grow_context(depth);
    fill_cache(runner_, scheduler_, kId, context_);
    add_tokens();
  }

  // A prefill is never completed, so that each is at the same depth. Decodes follow one another.
  void take_round() {
    std::this_thread::sleep_for(kPause);
    for (int i = 0; i < (tokens_ == 1 ? kDecodesInRound : 1); ++i) {
      const StepPlan plan = timed_step();
      if (tokens_ > 1) continue;
      scheduler_.complete(plan, 0);
      add_tokens();
    }
  }

  void forget_steps() { steps_.clear(); }
  nlohmann::json record() const {
    return {{"depth", depth_}, {"cache", runner_.info().kv_cache_dtype}, {"steps", steps_}};
  }

 private:
  static constexpr SequenceId kId = 0;

  void grow_context(int64_t count) {
    for (; count > 0; --count)
      context_.push_back(static_cast<int32_t>(random_() % runner_.info().vocab_size));
  }

  void add_tokens() {
    grow_context(tokens_);
    extend(scheduler_, kId, context_, std::ssize(context_) - tokens_);
  }

  // Times a step from its scheduling to the last token's logits.
  StepPlan timed_step() {
    Stretches& stretches = steps_.emplace_back();
    Clock::time_point last = Clock::now();
    const auto end_stretch = [&](std::string_view name) {
      const Clock::time_point now = Clock::now();
      stretches[name] += std::chrono::duration<double>(now - last).count();
      last = now;
    };
    StepPlan plan = scheduler_.plan();
    require(std::ssize(plan.batch.tokens) == tokens_, "a step of {} tokens was cut to {}", tokens_,
            plan.batch.tokens.size());
    runner_.pass(plan, [&](Pass& pass) {
      pass.watcher = [&](int64_t, const TapPoint& point, std::span<const Tensor>) {
        if (point.name != kAnglesTap) end_stretch(point.name);
      };
      const Tensor state = runner_.model().forward(pass);
      const Tensor logits = runner_.model().logits(pass.ops, state.slice(0, tokens_ - 1, tokens_));
      end_stretch("logits");
      require(std::isfinite(*logits.at<float>()), "the logits at depth {} are not finite", depth_);
    });
    return plan;
  }

  Runner runner_;
  Scheduler scheduler_;
  int64_t tokens_;
  int64_t depth_;
  std::mt19937 random_;
  std::vector<int32_t> context_;
  std::vector<Stretches> steps_;
};

void run(std::span<char*> arguments) {
  require(arguments.size() >= 5, "usage: bench_layers FOLDER THREADS TOKENS ROUNDS DEPTH...");
  const int threads = positive("THREADS", arguments[1]);
  const int tokens = positive("TOKENS", arguments[2]);
  const int rounds = positive("ROUNDS", arguments[3]);
  std::list<DeepSequence> sequences;
  for (const char* depth : arguments.subspan(4)) {
    DeepSequence& sequence = sequences.emplace_back(arguments[0], threads, tokens, positive("DEPTH", depth));
    sequence.take_round();
    sequence.forget_steps();
  }
  // The depths take turns, so that a slow moment of the machine does not pass for an effect of depth.
  for (int round = 0; round < rounds; ++round) {
    for (DeepSequence& sequence : sequences) sequence.take_round();
  }
  for (const DeepSequence& sequence : sequences) fmt::print("{}\n", sequence.record().dump());
}

}  // namespace
}  // namespace farspan::bench

int main(int argc, char** argv) { return farspan::bench::run_program(argc, argv, farspan::bench::run); }
