#include "engine/step_outputs.h"

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <utility>

namespace farspan {
namespace {

thread_local const RequestWorkers* serving = nullptr;

}  // namespace

RequestWorkers::RequestWorkers(const Runner& runner)
    : pool_(runner.thread_pool()),
      has_ranks_(runner.info().tensor_parallel_size > 1),
      samplers_(pool_.threads(), Sampler(pool_)) {}

bool RequestWorkers::is_calling_thread() const { return serving == this; }

// With ranks a constraint is in the caller's process, which only the stepping thread can reach. And one that
// several requests share is not called twice at once.
bool RequestWorkers::must_take_turns(std::span<Request* const> requests) const {
  std::map<const TokenConstraint*, const Request*> owners;
  return std::ranges::any_of(requests, [&](const Request* request) {
    const TokenConstraint* constraint = request->constraint();
    return constraint != nullptr &&
           (has_ranks_ || owners.emplace(constraint, request).first->second != request);
  });
}

void RequestWorkers::run(std::span<Request* const> requests, FunctionRef<void(size_t, Sampler&)> body) {
  if (must_take_turns(requests)) {
    for (size_t i = 0; i < requests.size(); ++i) body(i, samplers_[0]);
    return;
  }
  std::vector<std::exception_ptr> errors(requests.size());
  pool_.run(std::ssize(requests), Schedule::in_order, [&](int64_t i, int worker) {
    const RequestWorkers* outer = std::exchange(serving, this);
    try {
      body(i, samplers_[worker]);
    } catch (...) {
      errors[i] = std::current_exception();
    }
    serving = outer;
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

StepOutputs::StepOutputs(const StepPlan& plan, std::span<Request* const> requests, const ModelSpec& spec,
                         int64_t extra_drafts, RequestWorkers& workers)
    : plan_(plan),
      requests_(requests),
      spec_(spec),
      extra_drafts_(extra_drafts),
      workers_(workers),
      updates_(requests.size(), Updates(1)),
      head_drafts_(requests.size()) {}

Readers StepOutputs::readers() {
  return {.logits = [this](std::span<const LogitsRow> rows) { read(rows); },
          .draw_at =
              [this](size_t chunk, int64_t position) {
                return requests_[chunk]->draw_at(position, drafts_through(chunk, position));
              },
          .drawn = [this](size_t chunk, int64_t position,
                          Drawn drawn) { take(chunk, position, std::move(drawn)); },
          .outcome =
              [this](size_t chunk) {
                return ChunkOutcome{.accepted = std::ssize(updates_[chunk]) - 1,
                                    .drawn = updates_[chunk].back().token,
                                    .drafts = head_drafts_[chunk]};
              },
          .finished = [this] { look_ahead(); }};
}

// Returns the drafts among the chunk's tokens up to `position`.
std::span<const Token> StepOutputs::drafts_through(size_t chunk, int64_t position) const {
  const Chunk& planned = plan_.chunks[chunk];
  const int64_t count = std::max<int64_t>(position + 1 - (planned.end - planned.drafts), 0);
  return std::span(plan_.batch.tokens).subspan(plan_.batch.query_starts[chunk + 1] - planned.drafts, count);
}

// Returns the update that the output at `position` goes into, or null if it does not count.
Update* StepOutputs::update_at(size_t chunk, int64_t position) {
  Updates& own = updates_[chunk];
  const int64_t token = plan_.batch.query_starts[chunk] + position - plan_.chunks[chunk].begin;
  // A draft that is not finite counts as wrong. If the request then draws it, the next step fails.
  if (non_finite_.has(token) && requests_[chunk]->needs_finite()) return nullptr;
  if (const std::span drafts = drafts_through(chunk, position); !drafts.empty()) {
    // These logits count only if the tokens drawn so far are the drafts.
    const bool right = own.size() == drafts.size() && own.back().token == drafts.back();
    if (!right || own.back().finish_reason != FinishReason::none) return nullptr;
    own.emplace_back();
  }
  return &own.back();
}

void StepOutputs::take(size_t chunk, int64_t position, Drawn drawn) {
  if (Update* update = update_at(chunk, position))
    requests_[chunk]->take_drawn(position, std::move(drawn), *update);
}

// The rows of a prompt are scored side by side. Then each request goes through its own rows in order.
void StepOutputs::read(std::span<const LogitsRow> rows) {
  std::vector<Request*> scorers;
  std::vector<size_t> scored_rows;
  std::vector<Request*> readers;
  std::vector<size_t> starts;
  for (size_t row = 0; row < rows.size(); ++row) {
    Request* request = requests_[rows[row].chunk];
    if (request->is_scored(rows[row].position)) {
      scorers.push_back(request);
      scored_rows.push_back(row);
    }
    if (!readers.empty() && readers.back() == request) continue;
    readers.push_back(request);
    starts.push_back(row);
  }
  starts.push_back(rows.size());

  std::vector<std::optional<Drawn>> scores(rows.size());
  workers_.run(scorers, [&](size_t i, Sampler& sampler) {
    const LogitsRow& row = rows[scored_rows[i]];
    scores[scored_rows[i]] = scorers[i]->score(row.position, row.logits, sampler);
  });
  workers_.run(readers, [&](size_t i, Sampler& sampler) {
    for (size_t row = starts[i]; row < starts[i + 1]; ++row) {
      const auto [chunk, position, logits] = rows[row];
      if (scores[row]) {
        take(chunk, position, *std::move(scores[row]));
      } else if (Update* update = update_at(chunk, position)) {
        readers[i]->read(position, logits, sampler, *update);
      }
    }
  });
}

// Asks the requests that will decode again what may follow.
void StepOutputs::look_ahead() {
  const bool has_head = spec_.first_draft_track.has_value();
  if (!has_head && std::ranges::none_of(requests_, &Request::constraint)) return;
  workers_.run(requests_, [&](size_t chunk, Sampler&) {
    const Update& last = updates_[chunk].back();
    if (!last.token || last.finish_reason != FinishReason::none) return;
    requests_[chunk]->predict();
    if (has_head) head_drafts_[chunk] = requests_[chunk]->begin_drafts(extra_drafts_, draft_costs(spec_));
  });
}

}  // namespace farspan
