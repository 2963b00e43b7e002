#include "engine/output_head.h"

#include <algorithm>
#include <utility>

#include "engine/hooks/step_taps.h"
#include "ops/host_copy.h"
#include "parallel/ranks/whole_tap.h"

namespace farspan {
namespace {

// A row of logits takes over half a megabyte, and a prompt may want one for each token.
constexpr size_t kRowsAtOnce = 64;
constexpr size_t kRowsAtOnceOnDevice = 128;

// Returns the batch's tokens whose logits are wanted.
std::vector<int32_t> wanted_tokens(const StepPlan& plan) {
  const Batch& batch = plan.batch;
  std::vector<int32_t> tokens;
  for (size_t chunk = 0; chunk < plan.chunks.size(); ++chunk) {
    for (int32_t token = batch.query_starts[chunk]; token < batch.query_starts[chunk + 1]; ++token) {
      if (batch.positions[token] >= plan.chunks[chunk].first_output) tokens.push_back(token);
    }
  }
  return tokens;
}

size_t chunk_of(const Batch& batch, int32_t token) {
  return std::ranges::upper_bound(batch.query_starts, token) - batch.query_starts.begin() - 1;
}

Tensor state_of(Ops& ops, const PassResult& result, std::span<const int32_t> tokens) {
  std::vector<int32_t> rows;
  for (const int32_t token : tokens) rows.push_back(result.row_of(token));
  const bool are_adjacent = rows.back() - rows.front() + 1 == std::ssize(rows);
  return are_adjacent ? result.state.slice(0, rows.front(), rows.back() + 1)
                      : ops.rows_of(result.state, ops.integers(rows));
}

// Some of a step's wanted tokens, whose logits are computed together.
class Slice {
 public:
  Slice(const Batch& batch, std::span<const int32_t> tokens, const Readers& readers, bool may_draw)
      : batch_(batch), tokens_(tokens), readers_(readers), is_drawn_(tokens.size()) {
    if (!may_draw) return;
    draws_.reserve(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::optional<Draw> draw =
          readers.draw_at(chunk_of(batch, tokens[i]), batch.positions[tokens[i]]);
      is_drawn_[i] = draw.has_value();
      draws_.push_back(draw.value_or(Draw{}));
    }
  }

  std::span<const Draw> draws() const { return draws_; }
  bool has_draws() const { return std::ranges::count(is_drawn_, true) > 0; }
  bool wants_logits() const { return std::ranges::count(is_drawn_, false) > 0; }

  void give_logits(const Tensor& logits) const {
    std::vector<LogitsRow> rows;
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (is_drawn_[i]) continue;
      rows.push_back({chunk_of(batch_, tokens_[i]), batch_.positions[tokens_[i]],
                      logits ? std::span(logits.at<float>(i), logits.shape[1]) : std::span<float>()});
    }
    if (!rows.empty()) readers_.logits(rows);
  }

  void give_drawn(std::vector<Drawn> drawn) const {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (is_drawn_[i])
        readers_.drawn(chunk_of(batch_, tokens_[i]), batch_.positions[tokens_[i]], std::move(drawn[i]));
    }
  }

 private:
  const Batch& batch_;
  std::span<const int32_t> tokens_;
  const Readers& readers_;
  std::vector<bool> is_drawn_;
  std::vector<Draw> draws_;  // one for each token; the results of those that are not drawn are dropped
};

}  // namespace

OutputHead::OutputHead(const LoadedModel& loaded, Ops& ops, ProcessGroup& process_group)
    : loaded_(loaded),
      ops_(ops),
      process_group_(process_group),
      sampler_(process_group.size() == 1 && loaded.info.vocab_size <= DeviceSampler::kMaxVocabulary
                   ? loaded.backend->sampler()
                   : nullptr) {}

std::vector<Token> OutputHead::read(const StepPlan& plan, const PassResult& result, const Readers& readers,
                                    const std::function<void()>& may_stop, const Watch& watch,
                                    const Sequel& sequel) {
  NonFiniteRows unreported;
  NonFiniteRows& non_finite = watch.non_finite != nullptr ? *watch.non_finite : unreported;
  const auto note_marks = [&](const int32_t* marks) {
    for (int32_t token = 0; token < std::ssize(plan.batch.tokens); ++token)
      non_finite.note_layers(token, marks[result.row_of(token)]);
  };
  const auto download_marks = [&] { note_marks(HostCopy(ops_.device(), result.marks)->at<int32_t>()); };

  const std::vector<int32_t> wanted = wanted_tokens(plan);
  if (wanted.empty() || !result.state) {
    download_marks();
    if (process_group_.is_leader()) Slice(plan.batch, wanted, readers, /*may_draw=*/false).give_logits({});
    return {};
  }

  const StepTaps taps(plan, watch, loaded_.model->spec(), ops_.device(), process_group_);
  const size_t at_once = samples_on_device() ? kRowsAtOnceOnDevice : kRowsAtOnce;
  std::vector<Token> drawn_tokens;
  for (size_t first = 0; first < wanted.size(); first += at_once) {
    if (first > 0) may_stop();
    const auto tokens = std::span(wanted).subspan(first, std::min(at_once, wanted.size() - first));
    const Slice slice(plan.batch, tokens, readers, samples_on_device() && readers.draw_at);
    const bool host_reads = slice.wants_logits() || taps.shows_logits();
    if (first == 0 && host_reads) download_marks();
    const bool brings_marks = first == 0 && !host_reads;
    {
      const auto scope = ops_.scope();
      const Tensor logits = loaded_.model->logits(ops_, state_of(ops_, result, tokens));
      if (host_reads) {
        const HostCopy own(ops_.device(), logits);
        std::vector<float> joined;
        if (process_group_.size() > 1) joined = whole_logits(process_group_, *own, loaded_.info.vocab_size);
        if (!process_group_.is_leader()) continue;
        const Shape shape{std::ssize(tokens), loaded_.info.vocab_size};
        const Tensor whole = joined.empty() ? *own : Tensor::dense(joined.data(), DType::f32, shape);
        for (const int32_t row : non_finite_rows(whole, loaded_.thread_pool()))
          non_finite.note_logits(tokens[row]);
        if (taps.show_logits(tokens, whole) && slice.has_draws()) own.write_back();
        slice.give_logits(whole);
      }
      if (!slice.has_draws()) continue;
      sampler_->start(logits, slice.draws(),
                      sequel.queue ? sequel.tokens.slice(0, first, first + tokens.size()) : Tensor{},
                      brings_marks ? result.marks : Tensor{});
    }
    const bool all_started = drawn_tokens.size() + tokens.size() == wanted.size();
    if (sequel.queue && all_started) sequel.queue();

    DeviceSampler::Results results = sampler_->finish();
    if (brings_marks) note_marks(results.marks.data());
    for (size_t i = 0; i < tokens.size(); ++i) {
      // The host has checked the logits before the hooks, which may ban tokens.
      if (!host_reads && !results.drawn[i].finite) non_finite.note_logits(tokens[i]);
      drawn_tokens.push_back(results.drawn[i].token);
    }
    slice.give_drawn(std::move(results.drawn));
  }
  return sequel.queue && drawn_tokens.size() == wanted.size() ? drawn_tokens : std::vector<Token>();
}

}  // namespace farspan
