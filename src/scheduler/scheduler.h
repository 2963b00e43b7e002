#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cache/page_manager.h"
#include "core/batch.h"
#include "scheduler/budget.h"

namespace farspan {

using SequenceId = int64_t;  // A lower id is older.

struct SchedulerOptions {
  PageManagerOptions cache;
  int64_t max_sequences = 64;      // So many may be running at once.
  int64_t max_step_tokens = 2048;  // decodes included
  CostModel cost{};
  double flops_per_second = 1e12;  // a guess, until a step has been timed
  double step_seconds = 1;
  // If the running sequences have more tokens than this, each step reads some from a lower tier.
  int64_t tokens_in_memory = std::numeric_limits<int64_t>::max();
  // Attention does little arithmetic for each byte of the KV cache that it reads.
  bool has_light_attention = true;
};

// The part of one sequence that a step computes.
struct Chunk {
  SequenceId sequence = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t first_output = 0;  // Logits are wanted for [first_output, end). No position is asked for twice.
  int64_t reused = 0;        // tokens that the sequence took from the cache before its first step
  int64_t drafts = 0;        // So many of its last tokens are drafts.
  int32_t following = 0;     // the token at `end`, if that is known
};

struct StepPlan {
  std::vector<PageCopy> copies;  // These must be made first, even if the step is then abandoned.
  Batch batch;
  // These are in the batch's order. There are none only if no sequence has a token to compute.
  std::vector<Chunk> chunks;
  // If it has tokens, this is the likely batch of the next step; see plan_ahead. Their values are not known
  // yet.
  Batch next{};
  Discards discards{};  // These follow the copies.
};

// Decides what each step computes; docs/scheduling.md gives the policy. Pages are handed out in planning
// alone, so a sequence may be added or removed while a step runs. A plan that is never completed costs
// nothing.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);

  // Logits are wanted from position `first_output` on. At its longest, the sequence must fit the empty cache.
  void add(SequenceId id, std::span<const int32_t> tokens, int64_t first_output, Salt salt = 0);
  void append(SequenceId id, int32_t token);
  // Proposes draft tokens that follow the appended one. The next step computes as many as
  // it has room for, and at most kMaxDrafts. If any, `keep_drafts` must say how many were right before
  // anything else is done with the sequence.
  void propose(SequenceId id, std::span<const int32_t> drafts);
  void keep_drafts(SequenceId id, int64_t count);
  // Returns how many more drafts are worth trying than for a lone sequence in memory. It is negative in a
  // batch.
  int64_t extra_drafts() const;
  void remove(SequenceId id);

  // While hooks watch the model, new sequences compute all their tokens and take none from the prefix cache.
  // No draft is tried.
  void set_watched(bool watched) { watched_ = watched; }
  StepPlan plan();
  // Gives the latest plan its `next` batch, if that is sure to be one more decode of each sequence, unless
  // sequences come or go meanwhile. The next plan then leaves those that come to the plan after it.
  void plan_ahead(StepPlan& plan);
  // Keeps what the chunk computes, and all that follows it, out of the prefix cache. Call it before
  // `complete`.
  void keep_private(const Chunk& chunk);
  // Records that the latest plan ran, and how long it took.
  void complete(const StepPlan& plan, double seconds);

  // These two record why the latest plan could not run. They return the sequences that cannot go on, for the
  // caller to remove.
  std::vector<SequenceId> recover(const PagesLost& loss);
  std::vector<SequenceId> recover(const NoRoom& shortage);

  const PageManager& page_manager() const { return page_manager_; }
  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    SequenceId id = 0;
    std::vector<int32_t> tokens;
    int64_t first_output = 0;  // the first position whose logits are still wanted
    Salt salt = 0;
    std::vector<int32_t> drafts{};
    int64_t computed = 0;
    int64_t planned = 0;  // where its chunk ends in the plan being made
    SequencePages cache{};
    int64_t reused = 0;
    bool has_run = false;
    int64_t overtaken = 0;  // how many younger sequences started while only younger ones kept it out
    bool may_skip = false;  // A lower tier may have its next tokens.
    std::map<int64_t, int> losses{};  // how often each of its pages was lost, by index

    int64_t length() const { return std::ssize(tokens); }
    bool is_running() const { return !cache.pages.empty(); }
    bool is_decoding() const { return length() - computed == 1; }
    bool is_prefilling() const { return length() - computed > 1; }
  };
  // A sequence to advance, and how far at most.
  struct Turn {
    Sequence* sequence;
    int64_t goal;
  };
  enum class Outcome : uint8_t { kept_out, cut_short, reached_goal };

  Prefix reusable(const Sequence& sequence) const {
    return {std::span(sequence.tokens).first(watched_ ? 0 : sequence.first_output), sequence.salt};
  }
  void skip_stored_tokens();
  CostModel step_cost() const;
  double step_flops() const;
  void plan_decodes(Budget& budget);
  void plan_drafts(Budget& budget);
  void plan_prefills(Budget& budget);
  std::vector<Sequence*> prefills_by_age();
  Outcome take_turn(Sequence& sequence, const Budget& allowance, Budget& budget);
  std::optional<Turn> find_leader(const Sequence& follower);
  bool admit(Sequence& sequence);
  bool fits_beside_older_ones(const Sequence& sequence) const;
  void preempt_youngest();
  void requeue(SequenceId id);
  void record(Sequence& sequence, int64_t computed);
  StepPlan write_plan();
  void write_table(Batch& batch, const Sequence& sequence, int64_t end) const;

  SchedulerOptions options_;
  PageManager page_manager_;
  std::map<SequenceId, Sequence> running_;  // These hold pages for all their known tokens.
  std::map<SequenceId, Sequence> waiting_;
  // The oldest waiting sequence, if younger ones keep it out of the plan being made.
  Sequence* blocked_ = nullptr;
  int64_t max_running_;  // This is lowered when the tiers have no room, until a sequence ends.
  double seconds_per_flop_;
  int64_t preemptions_ = 0;
  bool watched_ = false;
  bool planned_ahead_ = false;
};

}  // namespace farspan
