#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/non_finite.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "platform/thread_pool.h"
#include "sampling/sampler.h"

namespace farspan {

// Runs the work of different requests side by side, on the back end's threads.
class RequestWorkers {
 public:
  explicit RequestWorkers(const Runner& runner);

  // Calls body(i, sampler) for each request. If any call throws, the first request's exception is rethrown
  // once all have ended.
  void run(std::span<Request* const> requests, FunctionRef<void(size_t, Sampler&)> body);
  // Whether the calling thread is within such a body.
  bool is_calling_thread() const;

 private:
  bool must_take_turns(std::span<Request* const> requests) const;

  ThreadPool& pool_;
  bool has_ranks_;
  std::vector<Sampler> samplers_;  // one for each worker
};

// Turns the logits or the draws of one step into its requests' updates.
class StepOutputs {
 public:
  // A chunk yields one update, and one more for each accepted draft.
  using Updates = std::vector<Update>;

  // There is a request for each chunk. `extra_drafts` is as the scheduler had it when it planned the step.
  StepOutputs(const StepPlan& plan, std::span<Request* const> requests, const ModelSpec& spec,
              int64_t extra_drafts, RequestWorkers& workers);

  // They refer to this object.
  Readers readers();
  NonFiniteRows& non_finite() { return non_finite_; }
  Updates& updates(size_t chunk) { return updates_[chunk]; }

 private:
  std::span<const Token> drafts_through(size_t chunk, int64_t position) const;
  Update* update_at(size_t chunk, int64_t position);
  void read(std::span<const LogitsRow> rows);
  void take(size_t chunk, int64_t position, Drawn drawn);
  void look_ahead();

  const StepPlan& plan_;
  std::span<Request* const> requests_;
  const ModelSpec& spec_;
  int64_t extra_drafts_;
  RequestWorkers& workers_;
  NonFiniteRows non_finite_;
  std::vector<Updates> updates_;
  std::vector<HeadDrafts*> head_drafts_;  // null where the draft head need not guess
};

}  // namespace farspan
