#include "scheduler/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

constexpr int64_t kLookahead = 1024;      // waiting sequences that a plan considers, oldest first
constexpr int64_t kMaxOvertakes = 16;     // how often a waiting sequence may be overtaken
constexpr int64_t kWorthWaitingFor = 64;  // tokens in common with a running prefill
constexpr int64_t kSkipCheckTokens = 1024;
constexpr int kMaxLosses = 3;  // how often a sequence may lose the same page
constexpr double kLongPromptSteps = 4;
constexpr double kShortStep = 0.25;  // the fraction of a full step taken while decodes meet a long prompt

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      page_manager_(options.cache),
      max_running_(options.max_sequences),
      seconds_per_flop_(1 / options.flops_per_second) {}

void Scheduler::add(SequenceId id, std::span<const int32_t> tokens, int64_t first_output, Salt salt) {
  FARSPAN_INVARIANT(0 <= first_output && first_output < std::ssize(tokens));
  waiting_.emplace(
      id,
      Sequence{
          .id = id, .tokens = {tokens.begin(), tokens.end()}, .first_output = first_output, .salt = salt});
}

void Scheduler::append(SequenceId id, int32_t token) { running_.at(id).tokens.push_back(token); }

void Scheduler::propose(SequenceId id, std::span<const int32_t> drafts) {
  const int64_t room = page_manager_.states().empty() ? kMaxDrafts : options_.cache.state.max_drafts;
  running_.at(id).drafts.assign(drafts.begin(), drafts.begin() + std::min(std::ssize(drafts), room));
}

// Drafts use the arithmetic that a step has to spare: more while it waits for the disk, less in a batch.
int64_t Scheduler::extra_drafts() const {
  constexpr int64_t kMaxFewer = 5;  // An exact copy still gets some drafts in any batch.
  int64_t tokens = 0;
  for (const auto& [id, sequence] : running_) tokens += sequence.computed;
  const bool waits_for_disk = options_.has_light_attention && tokens / 2 > options_.tokens_in_memory;
  return (waits_for_disk ? 2 : 0) - std::min((running() - 1) / 2, kMaxFewer);
}

void Scheduler::keep_drafts(SequenceId id, int64_t count) {
  Sequence& sequence = running_.at(id);
  FARSPAN_INVARIANT(sequence.computed == sequence.length() && sequence.length() + count <= sequence.planned);
  sequence.tokens.insert(sequence.tokens.end(), sequence.drafts.begin(), sequence.drafts.begin() + count);
  sequence.drafts.clear();
  record(sequence, sequence.length());
}

void Scheduler::remove(SequenceId id) {
  if (auto node = running_.extract(id)) {
    page_manager_.release(node.mapped().cache);
    max_running_ = options_.max_sequences;
  }
  waiting_.erase(id);
}

StepPlan Scheduler::plan() {
  for (auto& [id, sequence] : running_) page_manager_.states().end_step(sequence.cache.state);
  skip_stored_tokens();
  for (auto& [id, sequence] : running_) {
    sequence.planned = sequence.computed;
    page_manager_.windows().slide(sequence.cache.windows, sequence.computed);
  }
  blocked_ = nullptr;
  Budget budget(step_cost(), options_.max_step_tokens, step_flops());
  plan_decodes(budget);
  // Decodes that are under way would be computed again if a prompt joined them.
  const bool under_way = std::exchange(planned_ahead_, false) && budget.tokens() < options_.max_step_tokens;
  if (!under_way) plan_prefills(budget);
  if (!watched_) plan_drafts(budget);
  return write_plan();
}

// A window's pages and a state's slots change with each step, and are not known ahead.
void Scheduler::plan_ahead(StepPlan& plan) {
  const bool may_admit = !waiting_.empty() && running() < max_running_;
  if (may_admit || std::ssize(plan.chunks) != running() || !page_manager_.windows().empty() ||
      !page_manager_.states().empty() ||
      !std::ranges::all_of(running_, [](const auto& entry) { return entry.second.is_decoding(); }) ||
      std::ssize(plan.batch.tokens) != running())
    return;
  Batch next;
  for (auto& [id, sequence] : running_) {
    if (!page_manager_.reserve(sequence.cache, sequence.length() + 1)) return;
    next.positions.push_back(static_cast<int32_t>(sequence.length()));
    next.table_width = std::max(next.table_width, page_manager_.pages_for(sequence.length() + 1));
  }
  for (const auto& [id, sequence] : running_) write_table(next, sequence, sequence.length() + 1);
  next.tokens.resize(running_.size());
  next.query_starts = plan.batch.query_starts;
  plan.next = std::move(next);
  planned_ahead_ = true;
}

void Scheduler::keep_private(const Chunk& chunk) {
  int64_t& first = running_.at(chunk.sequence).cache.private_from;
  first = std::min(first, chunk.begin);
}

void Scheduler::complete(const StepPlan& plan, double seconds) {
  double flops = 0;
  int64_t prompt_tokens = 0;
  for (const Chunk& chunk : plan.chunks) {
    flops += options_.cost.flops(chunk.begin, chunk.end);
    if (chunk.end - chunk.drafts - chunk.begin > 1) prompt_tokens += chunk.end - chunk.begin;
    const auto found = running_.find(chunk.sequence);
    if (found == running_.end()) continue;
    Sequence& sequence = found->second;
    sequence.has_run = true;
    sequence.drafts.resize(chunk.drafts);
    page_manager_.states().advance(sequence.cache.state, chunk.end - chunk.drafts);
    record(sequence, chunk.end - chunk.drafts);
  }
  // A smaller step measures the memory's speed, which says little about a prefill.
  if (prompt_tokens >= options_.cost.min_prompt_tokens)
    seconds_per_flop_ = (seconds_per_flop_ + seconds / flops) / 2;
}

std::vector<SequenceId> Scheduler::recover(const PagesLost& loss) {
  const std::set<PageId> lost(loss.pages.begin(), loss.pages.end());
  std::vector<SequenceId> hopeless;
  for (auto next = running_.begin(); next != running_.end();) {
    Sequence& sequence = next++->second;
    const std::vector<PageId>& pages = sequence.cache.pages;
    const auto first = std::ranges::find_if(pages, [&](PageId page) { return lost.contains(page); });
    if (first == pages.end()) continue;
    if (++sequence.losses[first - pages.begin()] > kMaxLosses) hopeless.push_back(sequence.id);
    requeue(sequence.id);
  }
  for (const PageId page : lost) page_manager_.forget(page);
  return hopeless;
}

// Only a sequence that fails with the KV cache to itself has really failed.
std::vector<SequenceId> Scheduler::recover(const NoRoom& /*shortage*/) {
  StateManager& states = page_manager_.states();
  bool reused = false;
  for (auto& [id, sequence] : running_) {
    states.end_step(sequence.cache.state);
    reused |= page_manager_.reuse_written_pages(sequence.cache);
  }
  if (!reused && states.may_shrink()) {
    states.shrink();
    return {};
  }
  if (reused) return {};
  if (running() == 1) return {running_.begin()->first};
  preempt_youngest();
  max_running_ = running();
  return {};
}

// What follows a lost page is still stored, and another process may be ahead on the same prompt.
void Scheduler::skip_stored_tokens() {
  for (auto next = running_.begin(); next != running_.end();) {
    Sequence& sequence = next++->second;
    if (!std::exchange(sequence.may_skip, false) || !sequence.is_prefilling()) continue;
    page_manager_.recall(reusable(sequence));
    if (page_manager_.match(reusable(sequence)) > sequence.computed + page_manager_.reuse_tokens())
      requeue(sequence.id);
  }
}

// A step that reads a prompt's KV cache from the disk takes as many tokens as it may, to spread that cost.
CostModel Scheduler::step_cost() const {
  int64_t tokens = 0;
  for (const auto& [id, sequence] : running_) tokens += sequence.is_prefilling() ? sequence.computed : 0;
  CostModel cost = options_.cost;
  if (tokens > options_.tokens_in_memory)
    cost.min_prompt_tokens = std::max(cost.min_prompt_tokens, options_.max_step_tokens);
  return cost;
}

void Scheduler::record(Sequence& sequence, int64_t computed) {
  sequence.may_skip =
      options_.cache.tiers != nullptr && computed / kSkipCheckTokens > sequence.computed / kSkipCheckTokens;
  sequence.computed = computed;
  sequence.first_output = std::max(sequence.first_output, computed);
  page_manager_.commit(sequence.cache, std::span(sequence.tokens).first(computed));
  if (sequence.drafts.empty()) page_manager_.windows().slide(sequence.cache.windows, computed);
}

// A decode gains one token a step, so beside a long prompt it would crawl unless the steps were short.
double Scheduler::step_flops() const {
  const double full = options_.step_seconds / seconds_per_flop_;
  bool any_decode = false;
  bool any_long_prompt = false;
  for (const auto& [id, sequence] : running_) {
    any_decode |= sequence.is_decoding();
    any_long_prompt |= options_.cost.flops(sequence.computed, sequence.length()) > kLongPromptSteps * full;
  }
  return any_decode && any_long_prompt ? kShortStep * full : full;
}

void Scheduler::plan_decodes(Budget& budget) {
  for (auto next = running_.begin(); next != running_.end() && budget.tokens() > 0; ++next) {
    Sequence& sequence = next->second;
    if (!sequence.is_decoding()) continue;
    while (!page_manager_.reserve(sequence.cache, sequence.length())) {
      preempt_youngest();
      if (!sequence.is_running()) return;  // It was the youngest itself.
    }
    budget.spend_on_decode(sequence.computed);
    sequence.planned = sequence.length();
  }
}

// Drafts take only what is left over.
void Scheduler::plan_drafts(Budget& budget) {
  for (auto& [id, sequence] : running_) {
    if (!sequence.is_decoding() || sequence.planned < sequence.length()) continue;
    const int64_t end = sequence.length() + std::min(std::ssize(sequence.drafts), budget.tokens());
    while (sequence.planned < end && page_manager_.reserve(sequence.cache, sequence.planned + 1))
      budget.spend_on_decode(sequence.planned++);
  }
}

void Scheduler::plan_prefills(Budget& budget) {
  const std::vector<Sequence*> by_age = prefills_by_age();
  const Budget reserved = budget.quarter();
  for (Sequence* sequence : by_age) {
    if (reserved.is_spent() || take_turn(*sequence, reserved, budget) != Outcome::kept_out) break;
  }

  std::multimap<int64_t, Sequence*> by_tokens_left;
  for (Sequence* sequence : by_age) {
    const int64_t done =
        sequence->is_running() ? sequence->computed : page_manager_.match(reusable(*sequence));
    by_tokens_left.emplace(sequence->length() - done, sequence);
  }
  for (const auto& [tokens_left, sequence] : by_tokens_left) {
    if (budget.is_spent() || take_turn(*sequence, budget, budget) == Outcome::cut_short) break;
  }
}

std::vector<Scheduler::Sequence*> Scheduler::prefills_by_age() {
  std::vector<Sequence*> prefills;
  for (auto& [id, sequence] : waiting_) {
    if (running() >= max_running_ || std::ssize(prefills) == kLookahead) break;
    prefills.push_back(&sequence);
  }
  for (auto& [id, sequence] : running_) {
    if (sequence.is_prefilling()) prefills.push_back(&sequence);
  }
  std::ranges::sort(prefills, {}, &Sequence::id);
  return prefills;
}

// Plans as much of the sequence as `allowance` covers, and charges it to `budget`. A sequence starts only
// now, when there is time for it, so that it holds no page in vain and finds the longest prefix.
Scheduler::Outcome Scheduler::take_turn(Sequence& sequence, const Budget& allowance, Budget& budget) {
  Turn turn{&sequence, sequence.length()};
  if (!sequence.is_running()) {
    if (const std::optional<Turn> leader = find_leader(sequence)) {
      turn = *leader;
    } else if (!admit(sequence)) {
      return Outcome::kept_out;
    }
  }
  turn.goal = page_manager_.states().reach(turn.sequence->cache.state, turn.sequence->computed, turn.goal);
  int64_t& planned = turn.sequence->planned;
  if (planned >= turn.goal) return Outcome::reached_goal;
  const int64_t end = allowance.reach(planned, turn.goal);
  budget.spend_on_prompt(planned, end);
  planned = end;
  return end == turn.goal ? Outcome::reached_goal : Outcome::cut_short;
}

// Finds a running prefill that has yet to compute a prefix of the follower. The follower gives it its turns,
// and then reuses that prefix.
std::optional<Scheduler::Turn> Scheduler::find_leader(const Sequence& follower) {
  if (!options_.cache.reuse_prefixes) return std::nullopt;
  const Prefix wanted = reusable(follower);
  for (auto& [id, leader] : running_) {
    if (!leader.is_prefilling() || leader.salt != follower.salt) continue;
    int64_t shared = std::ranges::mismatch(wanted.tokens, leader.tokens).in1 - wanted.tokens.begin();
    shared -= shared % page_manager_.reuse_tokens();
    if (shared > leader.computed && shared >= page_manager_.match(wanted) + kWorthWaitingFor) {
      PageManager::expect_fork(leader.cache, shared);
      return Turn{&leader, shared};
    }
  }
  return std::nullopt;
}

bool Scheduler::admit(Sequence& sequence) {
  if (running() >= max_running_) return false;
  if (blocked_ != nullptr && (blocked_ == &sequence || blocked_->overtaken >= kMaxOvertakes)) return false;
  std::optional<SequencePages> cache = page_manager_.acquire(reusable(sequence), sequence.length());
  if (!cache) {
    if (sequence.id == waiting_.begin()->first && fits_beside_older_ones(sequence)) blocked_ = &sequence;
    return false;
  }
  if (blocked_ != nullptr) ++blocked_->overtaken;
  sequence.cache = std::move(*cache);
  sequence.computed = sequence.planned = sequence.cache.committed;
  sequence.overtaken = 0;
  if (!sequence.has_run) sequence.reused = sequence.computed;
  running_.insert(waiting_.extract(sequence.id));
  return true;
}

// Until it fits, the sequence would be waiting anyway, and loses nothing by being overtaken.
bool Scheduler::fits_beside_older_ones(const Sequence& sequence) const {
  int64_t pages = page_manager_.pages_for(sequence.length());
  for (const auto& [id, other] : running_) {
    if (id < sequence.id) pages += std::ssize(other.cache.pages) + 2 * options_.cache.state.slot_pages;
  }
  return pages <= options_.cache.pages;
}

void Scheduler::preempt_youngest() {
  FARSPAN_INVARIANT(running() > 1);
  requeue(running_.rbegin()->first);
  ++preemptions_;
}

void Scheduler::requeue(SequenceId id) {
  auto node = running_.extract(id);
  page_manager_.release(node.mapped().cache);
  node.mapped().drafts.clear();
  waiting_.insert(std::move(node));
}

StepPlan Scheduler::write_plan() {
  StepPlan plan;
  Batch& batch = plan.batch;
  std::vector<WindowManager::Span> spans;
  std::vector<StateManager::Span> state_spans;
  for (auto& [id, sequence] : running_) {
    if (sequence.planned == sequence.computed) continue;
    const int64_t certain = std::min(sequence.planned, sequence.length());
    page_manager_.windows().extend(sequence.cache.windows, sequence.computed, certain, sequence.planned);
    spans.push_back({&sequence.cache.windows, sequence.computed, sequence.planned});
    state_spans.push_back({&sequence.cache.state, sequence.computed, certain, sequence.planned});
    plan.chunks.push_back({.sequence = id,
                           .begin = sequence.computed,
                           .end = sequence.planned,
                           .first_output = std::min(sequence.first_output, sequence.planned),
                           .reused = sequence.reused,
                           .drafts = sequence.planned - certain,
                           .following = certain < sequence.length() ? sequence.tokens[certain] : 0});
    batch.table_width = std::max(batch.table_width, page_manager_.pages_for(sequence.planned));
  }

  batch.query_starts.push_back(0);
  for (const Chunk& chunk : plan.chunks) {
    const Sequence& sequence = running_.at(chunk.sequence);
    for (int64_t position = chunk.begin; position < chunk.end; ++position) {
      const int64_t draft = position - sequence.length();
      batch.tokens.push_back(draft < 0 ? sequence.tokens[position] : sequence.drafts[draft]);
      batch.positions.push_back(static_cast<int32_t>(position));
    }
    batch.query_starts.push_back(static_cast<int32_t>(batch.tokens.size()));
    write_table(batch, sequence, chunk.end);
  }
  batch.windows = page_manager_.windows().tables(spans);
  batch.states = page_manager_.plan_states(state_spans);
  plan.copies = page_manager_.take_copies();
  plan.discards = page_manager_.take_discards();
  return plan;
}

void Scheduler::write_table(Batch& batch, const Sequence& sequence, int64_t end) const {
  const auto pages = std::span(sequence.cache.pages).first(page_manager_.pages_for(end));
  batch.block_table.insert(batch.block_table.end(), pages.begin(), pages.end());
  batch.block_table.insert(batch.block_table.end(), batch.table_width - std::ssize(pages), -1);
}

}  // namespace farspan
