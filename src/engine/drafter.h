#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/hooks/watch.h"
#include "engine/loaded_model.h"
#include "sampling/head_drafts.h"

namespace farspan {

// What a step has made of one chunk.
struct ChunkOutcome {
  int64_t accepted = 0;          // how many of the chunk's drafts were accepted
  std::optional<Token> drawn{};  // the token that follows those
  HeadDrafts* drafts = nullptr;  // set if the head should guess what follows that
};
// It is given the index of a chunk, once the step's logits have been read. Only rank 0 calls it.
using OutcomeReader = std::function<ChunkOutcome(size_t)>;

DraftCosts draft_costs(const ModelSpec& spec);

// Runs a model's head for multi-token prediction, at the end of a step.
//
// The head's row at a position is made from the model's state there and the next token. Each guess writes one
// more row, which a later step overwrites. So a shared page's last row may come from another request's next
// token. That can cost a draft, but never changes an output.
//
// No draft is verified while there is a hook. The head then guesses only to show its logits, twice a token.
class Drafter {
 public:
  Drafter(const LoadedModel& loaded, Ops& ops, ProcessGroup& process_group);

  // `state` is what the forward pass of `plan` returned, and that step is still open. All ranks call this.
  void run(const StepPlan& plan, const Tensor& state, const OutcomeReader& outcome_of, const Watch& watch);

 private:
  // The head's next row for one chunk.
  struct Row {
    int32_t chunk = 0;
    int32_t source = 0;  // its row of the states, or of the last guess
    int32_t position = 0;
    Token token = 0;
  };
  struct Best {
    Token token = 0;
    float logit = 0;
    float sum = 0;  // the sum of exp(x - logit) over all logits x

    // The sum of logits that are not finite is 0, or not finite either.
    float probability() const { return sum >= 1 ? 1 / sum : 0; }
  };

  // What the head has to do in a step. Rank 0 decides that.
  struct Work {
    std::vector<Row> appended;
    std::vector<Row> guessing;
    std::vector<Interval> tokens;     // that may be guessed
    std::vector<HeadDrafts*> drafts;  // where each chunk's drafts go; only rank 0 has them
  };

  Work list_work(const StepPlan& plan, const OutcomeReader& outcome_of, const Watch& watch);
  std::vector<Interval> own_part_of(std::span<const Interval> tokens) const;
  void pass(const StepPlan& plan, std::span<const Row> rows, FunctionRef<void(Pass&)> body);
  Tensor take(const Tensor& all, std::span<const Row> rows);
  std::vector<Best> best_tokens(const Tensor& logits, std::span<const Interval> wanted);
  void show(const StepPlan& plan, std::span<const Row> rows, const Tensor& logits, const Watch& watch);

  const LoadedModel& loaded_;
  const DraftHead& head_;
  Ops& ops_;
  ProcessGroup& process_group_;
  Interval shard_;     // this rank's part of the vocabulary
  int64_t page_rows_;  // the fewest of the head's tracks
};

}  // namespace farspan
