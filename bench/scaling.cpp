// Records the tasks and serial stretches of real steps, as they are cut for several numbers of workers. It
// prints a line of JSON for each number, which bench/scaling_model.py replays.

#include <fmt/core.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "filled_cache.h"
#include "platform/host_limits.h"
#include "platform/thread_pool.h"
#include "program.h"

namespace farspan::bench {
namespace {

// Decodes go round so many sets of tokens, whose experts together outgrow the processor's caches.
constexpr int kTokenSets = 8;

using Clock = std::chrono::steady_clock;
double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Runs every task on the calling thread, and times it.
class Recorder final : public JobInterceptor {
 public:
  explicit Recorder(int workers) : workers_(workers) {}

  void start() {
    jobs_.clear();
    last_ = Clock::now();
  }

  // The workers' ranges run from the last to the first, so that none finds its first task prefetched.
  void run(int64_t tasks, Schedule schedule, TaskBody body, const char* caller) override {
    if (tasks <= 1 || is_in_job_) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    const double serial = seconds_since(last_);
    Job& job = jobs_.emplace_back(Job{caller, schedule, serial, std::vector<double>(tasks)});
    is_in_job_ = true;
    const int64_t ranges = schedule == Schedule::in_ranges ? workers_ : 1;
    for (int64_t range = ranges - 1; range >= 0; --range) {
      for (int64_t task = ceil_div(tasks * range, ranges); task < ceil_div(tasks * (range + 1), ranges);
           ++task) {
        const Clock::time_point start = Clock::now();
        body(task, 0);
        job.tasks[task] = seconds_since(start);
      }
    }
    is_in_job_ = false;
    last_ = Clock::now();
  }

  // The last job has no tasks, and holds the serial end of the step.
  nlohmann::json finish() {
    jobs_.push_back({"end", Schedule::in_ranges, seconds_since(last_), {}});
    nlohmann::json jobs;
    for (const Job& job : jobs_) {
      jobs.push_back({{"caller", job.caller},
                      {"in_order", job.schedule == Schedule::in_order},
                      {"serial", job.serial},
                      {"tasks", job.tasks}});
    }
    return jobs;
  }

 private:
  struct Job {
    const char* caller;
    Schedule schedule;
    double serial;  // the seconds between the job before and this one
    std::vector<double> tasks;
  };

  int workers_;
  std::vector<Job> jobs_;
  Clock::time_point last_;
  bool is_in_job_ = false;
};

struct Case {
  std::filesystem::path model;
  int64_t requests;
  int64_t tokens;  // of each request, in a step
  int64_t depth;
};

// A model that takes steps of one case.
class Stepper {
 public:
  virtual ~Stepper() = default;
  // It calls `start` and `stop` around the part that counts.
  virtual void step(FunctionRef<void()> start, FunctionRef<void()> stop) = 0;
  void warm_up() {
    step([] {}, [] {});
  }
  // Returns about how many bytes of weights and KV cache a step reads.
  virtual double bytes() const = 0;
};

std::vector<Token> random_tokens(int64_t count, int64_t vocab_size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocab_size);
  return tokens;
}

// The layers alone, after a cache of made-up rows. The step is never completed, so each is at the same depth.
class Layers final : public Stepper {
 public:
  Layers(const Case& own, int workers)
      : case_(own), runner_(own.model, {.threads = workers}), scheduler_(in_whole_steps()) {
    const int64_t vocab_size = runner_.info().vocab_size;
    if (own.tokens > 1) {
      fill_cache(runner_, scheduler_, 0, random_tokens(own.depth + own.tokens, vocab_size, 0), own.depth);
    } else {
      for (SequenceId id = 0; id < own.requests; ++id)
        fill_cache(runner_, scheduler_, id, random_tokens(own.depth, vocab_size, id));
      for (SequenceId id = 0; id < own.requests; ++id) scheduler_.append(id, 0);
    }
    plan_ = scheduler_.plan();
    require(std::ssize(plan_.batch.tokens) == own.requests * own.tokens, "a step of {} tokens was cut to {}",
            own.requests * own.tokens, plan_.batch.tokens.size());
  }

  void step(FunctionRef<void()> start, FunctionRef<void()> stop) override {
    plan_.batch.tokens = random_tokens(std::ssize(plan_.batch.tokens), runner_.info().vocab_size,
                                       case_.tokens == 1 ? steps_++ % kTokenSets : 0);
    runner_.pass(plan_, [&](Pass& pass) {
      bool has_started = false;
      pass.before_layer = [&] {
        if (!std::exchange(has_started, true)) start();
      };
      const Tensor state = runner_.model().forward(pass);
      stop();
      require(std::isfinite(*state.at<float>()), "the result is not finite");
    });
  }

  double bytes() const override {
    const ModelSpec& spec = runner_.model().spec();
    int64_t experts = code_bytes(WeightFormat::bits12, spec.weights.expert_values);
    for (const ExpertSizes& layer : spec.weights.experts) experts += layer.coded_bytes;
    const double unused =
        std::pow(1 - 1 / static_cast<double>(spec.tokens_per_expert_use), case_.requests * case_.tokens);
    return static_cast<double>(runner_.info().weight_bytes) - unused * static_cast<double>(experts) +
           static_cast<double>(runner_.info().kv_bytes_per_token * case_.requests * case_.depth);
  }

 private:
  SchedulerOptions in_whole_steps() const {
    SchedulerOptions options = runner_.scheduler_options();
    options.step_seconds = 1e9;
    options.max_step_tokens = std::max<int64_t>(case_.tokens, 512);
    return options;
  }

  Case case_;
  Runner runner_;
  Scheduler scheduler_;
  StepPlan plan_;
  int64_t steps_ = 0;
};

// Whole decode steps of an engine, with its scheduling, output head and sampling.
class WholeSteps final : public Stepper {
 public:
  WholeSteps(const Case& own, int workers) : engine_(own.model, {.threads = workers}) {
    for (int64_t request = 0; request < own.requests; ++request) {
      engine_.submit(random_tokens(own.depth, engine_.info().vocab_size, request), {.top_p = 0.95,
                                                                                    .top_k = 20,
                                                                                    .seed = request,
                                                                                    .max_tokens = 1000,
                                                                                    .ignore_eos = true,
                                                                                    .presence_penalty = 1.5});
    }
    while (engine_.stats().prompt_tokens < own.requests * own.depth) engine_.step();
  }

  void step(FunctionRef<void()> start, FunctionRef<void()> stop) override {
    start();
    engine_.step();
    stop();
  }
  double bytes() const override { return static_cast<double>(engine_.info().weight_bytes); }

 private:
  Engine engine_;
};

// Returns the time of a job in which each worker has a task that waits for the others to begin theirs.
double seconds_of_barrier(int workers) {
  constexpr int kJobs = 2000;
  ThreadPool pool(workers);
  std::atomic<int64_t> begun = 0;
  const Clock::time_point start = Clock::now();
  for (int64_t job = 1; job <= kJobs; ++job) {
    pool.run(workers, Schedule::in_ranges, [&](int64_t, int) {
      for (++begun; begun < job * workers;) {
      }
    });
  }
  return workers > 1 ? seconds_since(start) / kJobs : 0;
}

void run(std::span<char*> arguments) {
  require(arguments.size() >= 7,
          "usage: bench_scaling MODEL layers|whole REQUESTS TOKENS DEPTH ROUNDS WORKERS...");
  const Case own{arguments[0], positive("REQUESTS", arguments[2]), positive("TOKENS", arguments[3]),
                 std::string_view(arguments[4]) == "0" ? 0 : positive("DEPTH", arguments[4])};
  const int rounds = positive("ROUNDS", arguments[5]);
  std::vector<std::unique_ptr<Stepper>> steppers;
  std::vector<nlohmann::json> records;
  for (const char* digits : arguments.subspan(6)) {
    const int workers = positive("WORKERS", digits);
    steppers.push_back(std::string_view(arguments[1]) == "whole"
                           ? std::unique_ptr<Stepper>(std::make_unique<WholeSteps>(own, workers))
                           : std::make_unique<Layers>(own, workers));
    for (int i = 0; i < (own.tokens == 1 ? kTokenSets : 1); ++i) steppers.back()->warm_up();
    records.push_back({{"workers", workers}, {"bytes", steppers.back()->bytes()}});
  }

  // The numbers take turns, so that a slow moment of the machine meets them all.
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < steppers.size(); ++i) {
      const int workers = records[i]["workers"];
      std::this_thread::sleep_for(std::chrono::milliseconds(3));  // The last pool's workers stop spinning.
      if (workers > 1) {
        Recorder recorder(workers);
        steppers[i]->step([&] { recorder.start(); },
                          [&] { records[i]["recorded"].push_back(recorder.finish()); });
      }
      if (workers > usable_threads()) continue;
      // In a real decode no worker is asleep when a step begins.
      if (own.tokens == 1 && workers > 1) steppers[i]->warm_up();
      Clock::time_point start;
      steppers[i]->step([&] { start = Clock::now(); },
                        [&] { records[i]["measured"].push_back(seconds_since(start)); });
    }
  }
  for (nlohmann::json& record : records) {
    if (record.contains("measured")) record["barrier"] = seconds_of_barrier(record["workers"]);
    fmt::print("{}\n", record.dump());
  }
}

}  // namespace
}  // namespace farspan::bench

int main(int argc, char** argv) { return farspan::bench::run_program(argc, argv, farspan::bench::run); }
