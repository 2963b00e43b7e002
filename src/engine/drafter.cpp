#include "engine/drafter.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/integers.h"
#include "engine/hooks/step_taps.h"
#include "engine/hooks/tap_names.h"
#include "parallel/ranks/whole_tap.h"

namespace farspan {
namespace {

// One more token in a decode costs about so much of its time, as measured on two cores with 4-bit weights.
// With experts it also reads weights of its own; that cost is an estimate.
constexpr double kVerifyCost = 0.22;
constexpr double kVerifyCostWithExperts = 0.35;
// A logit so far below the best adds nothing to a sum of probabilities.
constexpr float kNegligibleLogit = 12;
// A hook is shown two guesses, since only the second reads the head's own output.
constexpr int64_t kShownGuesses = 2;

}  // namespace

// A decode's time goes with the weights that it reads, and so with its products.
DraftCosts draft_costs(const ModelSpec& spec) {
  const auto logit = static_cast<double>(2 * spec.width);
  const double step = spec.flops_per_token + logit * static_cast<double>(spec.vocab_size);
  const size_t own_tracks = spec.tracks.size() - *spec.first_draft_track;
  return {.verify = spec.has_experts ? kVerifyCostWithExperts : kVerifyCost,
          .layer = spec.draft_flops / step,
          .logit = logit / step,
          .cache = static_cast<double>(own_tracks) /
                   static_cast<double>(std::max<size_t>(*spec.first_draft_track, 1)),
          .vocab_size = spec.vocab_size};
}

Drafter::Drafter(const LoadedModel& loaded, Ops& ops, ProcessGroup& process_group)
    : loaded_(loaded),
      head_(*loaded.model->draft_head()),
      ops_(ops),
      process_group_(process_group),
      shard_(process_group.rank_info().world.of(loaded.spec.vocab_size)),
      page_rows_(
          std::ranges::min(std::span(loaded.plan.layout.tracks).subspan(*loaded.spec.first_draft_track), {},
                           &TrackLayout::page_rows)
              .page_rows) {}

void Drafter::run(const StepPlan& plan, const Tensor& state, const OutcomeReader& outcome_of,
                  const Watch& watch) {
  const bool is_shown = StepTaps::is_hooked(watch.hooks, kDraftLogitsTap);
  Work work = list_work(plan, outcome_of, watch);
  if (!work.appended.empty()) {
    const auto scope = ops_.scope();
    const Tensor hidden = head_.hidden_of(ops_, take(state, work.appended));
    pass(plan, work.appended, [&](Pass& own) { head_.append(own, hidden); });
  }

  const std::vector<Interval> wanted = own_part_of(work.tokens);
  const auto scope = ops_.scope();
  Tensor hidden;
  std::vector<Row> rows = std::move(work.guessing);
  for (int64_t guesses = 1; !rows.empty(); ++guesses) {
    hidden = hidden ? take(hidden, rows) : head_.hidden_of(ops_, take(state, rows));
    pass(plan, rows, [&](Pass& own) { hidden = head_.forward(own, hidden); });
    const auto of_logits = ops_.scope();
    const Tensor logits = head_.logits(ops_, hidden, wanted);
    if (is_shown) show(plan, rows, logits, watch);
    const std::vector<Best> best = best_tokens(logits, wanted);

    std::vector<Row> next;
    for (int32_t i = 0; process_group_.is_leader() && i < std::ssize(rows); ++i) {
      const Row& row = rows[i];
      const bool goes_on = is_shown ? guesses < kShownGuesses
                                    : work.drafts[row.chunk]->take(best[i].token, best[i].probability());
      // The page of a chunk's last token is mapped, and neither a prefix nor a snapshot shares its later
      // rows.
      const bool has_room = row.position + 1 < round_up(plan.chunks[row.chunk].end, page_rows_);
      if (goes_on && has_room) next.push_back({row.chunk, i, row.position + 1, best[i].token});
    }
    rows = process_group_.broadcast(next);
  }
}

// Each token that the step keeps gets a row. If a token was drawn after the last, that row may be a guess.
Drafter::Work Drafter::list_work(const StepPlan& plan, const OutcomeReader& outcome_of, const Watch& watch) {
  const Batch& batch = plan.batch;
  const bool is_shown = StepTaps::is_hooked(watch.hooks, kDraftLogitsTap);
  Work work;
  DraftVocabulary vocabulary;
  for (int32_t index = 0; process_group_.is_leader() && index < std::ssize(plan.chunks); ++index) {
    const Chunk& chunk = plan.chunks[index];
    const ChunkOutcome outcome = outcome_of(index);
    const auto last =
        static_cast<int32_t>(batch.query_starts[index + 1] - 1 - chunk.drafts + outcome.accepted);
    for (int32_t row = batch.query_starts[index]; row < last; ++row)
      work.appended.push_back({index, row, batch.positions[row], batch.tokens[row + 1]});
    const bool guesses = watch.hooks.empty() ? outcome.drafts != nullptr : is_shown && outcome.drawn;
    (guesses ? work.guessing : work.appended)
        .push_back({index, last, batch.positions[last], outcome.drawn.value_or(chunk.following)});
    work.drafts.push_back(outcome.drafts);
    if (outcome.drafts != nullptr) vocabulary.join(outcome.drafts->vocabulary());
  }
  work.tokens = is_shown ? std::vector{Interval{0, loaded_.spec.vocab_size}} : vocabulary.ranges();
  if (process_group_.size() > 1) {
    std::tie(work.appended, work.guessing, work.tokens) =
        process_group_.broadcast(std::tuple(work.appended, work.guessing, work.tokens));
  }
  return work;
}

std::vector<Interval> Drafter::own_part_of(std::span<const Interval> tokens) const {
  std::vector<Interval> part;
  for (const auto [begin, end] : tokens) {
    const Interval own{std::max(begin, shard_.begin) - shard_.begin,
                       std::min(end, shard_.end) - shard_.begin};
    if (own.size() > 0) part.push_back(own);
  }
  return part;
}

Tensor Drafter::take(const Tensor& all, std::span<const Row> rows) {
  std::vector<int32_t> sources(rows.size());
  std::ranges::transform(rows, sources.begin(), &Row::source);
  return ops_.rows_of(all, ops_.integers(sources));
}

// The pass has the step's sequences and their pages, but some sequences may have no token in it.
void Drafter::pass(const StepPlan& plan, std::span<const Row> rows, FunctionRef<void(Pass&)> body) {
  Batch batch = plan.batch;
  batch.tokens.clear();
  batch.positions.clear();
  std::ranges::fill(batch.query_starts, 0);
  for (const Row& row : rows) {
    batch.tokens.push_back(row.token);
    batch.positions.push_back(row.position);
    ++batch.query_starts[row.chunk + 1];
  }
  std::partial_sum(batch.query_starts.begin(), batch.query_starts.end(), batch.query_starts.begin());
  const std::vector<TrackHandle> tracks = loaded_.store->handles(
      ops_, batch,
      [&](std::span<const int32_t> values, const Shape& shape) { return ops_.integers(values, shape); });
  // A head that is not finite fails no request, so nothing reads its marks.
  Pass own{.ops = ops_,
           .tokens = ops_.integers(batch.tokens),
           .positions = ops_.integers(batch.positions),
           .tracks = tracks,
           .before_layer = {},
           .non_finite = ops_.integers(std::vector<int32_t>(rows.size())),
           .start_position = loaded_.slice.start_position};
  body(own);
}

std::vector<Drafter::Best> Drafter::best_tokens(const Tensor& logits, std::span<const Interval> wanted) {
  std::vector<Best> own(logits.shape[0], {.logit = std::numeric_limits<float>::lowest()});
  loaded_.thread_pool().for_each(logits.shape[0], logits.shape[1], [&](int64_t row) {
    const float* values = logits.at<float>(row);
    Best& best = own[row];
    for (const auto [begin, end] : wanted) {
      const float* top = std::max_element(values + begin, values + end);
      if (*top > best.logit) best = {static_cast<Token>(shard_.begin + (top - values)), *top};
    }
    for (const auto [begin, end] : wanted) {
      for (const float logit : std::span(values + begin, values + end)) {
        if (logit > best.logit - kNegligibleLogit) best.sum += std::exp(logit - best.logit);
      }
    }
  });
  const std::vector<std::vector<Best>> all = process_group_.all_gather(own);
  own = all[0];
  for (const std::vector<Best>& shard : std::span(all).subspan(1)) {
    for (size_t row = 0; row < own.size(); ++row) {
      const auto [low, high] =
          std::minmax(shard[row], own[row], [](const Best& a, const Best& b) { return a.logit < b.logit; });
      own[row] = {high.token, high.logit, high.sum + low.sum * std::exp(low.logit - high.logit)};
    }
  }
  return own;
}

void Drafter::show(const StepPlan& plan, std::span<const Row> rows, const Tensor& logits,
                   const Watch& watch) {
  std::vector<float> whole = whole_logits(process_group_, logits, loaded_.spec.vocab_size);
  if (!process_group_.is_leader()) return;
  std::vector<RequestId> requests;
  std::vector<int32_t> positions;
  std::vector<Token> tokens;
  for (const Row& row : rows) {
    requests.push_back(plan.chunks[row.chunk].sequence);
    positions.push_back(row.position + 1);
    tokens.push_back(row.token);
  }
  const Tensor value = Tensor::dense(whole.data(), DType::f32, {std::ssize(rows), loaded_.spec.vocab_size});
  StepTaps::show_derived(watch.hooks, {kDraftLogitsTap, value, requests, positions, tokens});
}

}  // namespace farspan
