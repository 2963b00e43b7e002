#include "engine/runner.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <string_view>
#include <vector>

#include "engine/hooks/span_probe.h"
#include "engine/hooks/step_taps.h"
#include "engine/on_device.h"

namespace farspan {
namespace {

constexpr std::string_view kStepAdvice =
    "a step does not fit beside the KV cache; lower gpu_memory_utilization or max_num_batched_tokens";

struct LastLayerReached : std::exception {};

void sum_over_ranks(ProcessGroup& process_group, const std::vector<float>& own, std::span<float> sum) {
  std::ranges::fill(sum, 0.0F);
  for (const std::vector<float>& term : process_group.gather<std::vector<float>>(own)) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += term[i];
  }
}

}  // namespace

Runner::Runner(const std::filesystem::path& folder, const EngineOptions& options,
               const ModelSlice& model_slice, ProcessGroup& process_group,
               const std::filesystem::path& system_root)
    : process_group_(process_group),
      loaded_(folder, options, model_slice, process_group, system_root),
      ops_(*loaded_.backend, loaded_.exchange.get()) {
  if (model_slice.refreshes_cache) outdated_.emplace(*disk());
  if (model().draft_head() != nullptr) drafter_.emplace(loaded_, ops_, process_group_);
  if (loaded_.plan.uses_graphs && model_slice.layer_range.head) graphs_.emplace(*device(), loaded_.spec);
}

RefreshState Runner::advance_refresh() {
  RefreshState state = retire_outdated(outdated_->state().tokens);
  outdated_->advance();
  state.tokens = outdated_->state().tokens;
  state.start = outdated_->state().start;
  return state;
}

// Rank 0's entries say what is left to do, so they are removed last.
RefreshState Runner::retire_outdated(const std::vector<int32_t>& tokens) {
  const bool stored = process_group_.all(tokens.empty() || outdated_->secure(tokens));
  if (stored && !process_group_.is_leader()) outdated_->retire(tokens);
  process_group_.barrier();
  if (stored && process_group_.is_leader()) outdated_->retire(tokens);

  const RefreshState& own = outdated_->state();
  RefreshState state{.stored = stored,
                     .total_tokens = own.total_tokens,
                     .replaced_tokens = own.replaced_tokens,
                     .keys = process_group_.all_gather(disk()->key())};
  for (const auto& [files, bytes] :
       process_group_.all_gather(std::pair(own.files_removed, own.bytes_removed))) {
    state.files_removed += files;
    state.bytes_removed += bytes;
  }
  return state;
}

bool Runner::run(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
                 const Watch& watch) {
  if (graphs_ && watch.is_empty() && DecodeGraphs::decodes(plan)) {
    decode(plan, readers, may_stop, watch);
    return false;
  }
  StepTaps taps(plan, watch, model().spec(), device(), process_group_);
  std::vector<SpanProbe> probes;
  probes.reserve(watch.spans.size());
  for (const SpanQuery& query : watch.spans)
    probes.emplace_back(query, plan.batch, info().layers, process_group_.rank_info().world.of(info().heads),
                        info().heads);
  const Pass* running = nullptr;
  const AttentionObserver observe = [&](const AttendedPart& part) {
    for (SpanProbe& probe : probes) probe.observe(*running, part);
  };
  pass(plan, 0, probes.empty() ? AttentionObserver() : observe, [&](Pass& step) {
    running = &step;
    step.before_layer = may_stop;
    if (!watch.hooks.empty()) {
      step.watcher = std::bind_front(&StepTaps::show_layer, &taps);
      step.shown_tokens = std::bind_front(&StepTaps::shown_tokens, &taps);
    }
    const Tensor state = forward(step);
    for (size_t i = 0; i < probes.size(); ++i)
      sum_over_ranks(process_group_, probes[i].masses(),
                     process_group_.is_leader() ? watch.masses[i] : std::span<float>());
    head_.read(plan, {state, step.non_finite}, readers, may_stop, watch, {});
    if (readers.finished) readers.finished();
    if (drafter_) drafter_->run(plan, state, readers.outcome, watch);
  });
  return taps.patched_a_layer();
}

// The head and the sampler are queued while the graph runs, and so is the next step's graph.
void Runner::decode(const StepPlan& plan, const Readers& readers, const std::function<void()>& may_stop,
                    const Watch& watch) {
  std::optional<PassResult> result = ahead_ ? ahead_->result_for(plan) : std::nullopt;
  if (result) may_stop();
  ahead_.reset();
  on_device(device(), kStepAdvice, [&] {
    if (!result) result = replay(plan, 0, may_stop);
    const int64_t rows = std::ssize(plan.next.tokens);
    StepAhead next{{.copies = {}, .batch = plan.next, .chunks = plan.chunks}, {}};
    const auto queue_next = [&] { next.result = replay(next.plan, rows, [] {}); };
    const auto sequel =
        rows > 0 ? OutputHead::Sequel{integers_.front(rows), queue_next} : OutputHead::Sequel{};
    next.plan.batch.tokens = head_.read(plan, *result, readers, may_stop, watch, sequel);
    if (readers.finished) readers.finished();
    if (!next.plan.batch.tokens.empty()) ahead_ = std::move(next);
  });
}

PassResult Runner::replay(StepPlan plan, int64_t drawn, FunctionRef<void()> may_stop) {
  plan.batch = DecodeGraphs::padded(std::move(plan.batch), loaded_.spec);
  PassResult result;
  try {
    pass(plan, drawn, {}, [&](Pass& step) {
      may_stop();
      const auto forward_to = [&](const Tensor& state) {
        loaded_.backend->convert(forward(step).split_last(state.shape[1]), state.split_last(state.shape[1]));
      };
      result = {graphs_->run(plan.batch, forward_to, [&] { process_group_.barrier(); }), step.non_finite};
    });
  } catch (...) {
    // Some ranks may have recorded what others have not.
    if (process_group_.size() > 1) graphs_.emplace(*device(), loaded_.spec);
    throw;
  }
  return result;
}

void Runner::pass(const StepPlan& plan, FunctionRef<void(Pass&)> body) { pass(plan, 0, {}, body); }

void Runner::pass(const StepPlan& plan, int64_t drawn, const AttentionObserver& observer,
                  FunctionRef<void(Pass&)> body) {
  ahead_.reset();
  const Batch& batch = plan.batch;
  on_device(device(), kStepAdvice, [&] {
    store().copy(plan.copies);
    store().discard(plan.discards);
    const auto scope = ops_.scope();
    integers_.clear();
    Pass step{.ops = ops_,
              .tokens = integers_.add(batch.tokens),
              .positions = integers_.add(batch.positions),
              .tracks = {},
              .before_layer = {},
              .non_finite = integers_.add(std::vector<int32_t>(batch.tokens.size())),
              .start_position = loaded_.slice.start_position};
    const auto keep = [&](std::span<const int32_t> values, const Shape& shape) {
      return integers_.add(values, shape);
    };
    store().run_step(ops_, batch, keep, [&](std::span<TrackHandle> tracks) {
      const std::vector<States> states = store().states(batch, keep);
      integers_.send(drawn);
      step.tracks = tracks;
      step.states = states;
      if (observer) {
        for (TrackHandle& track : tracks) track.report_to(observer);
      }
      loaded_.checkpoint.read_unchanged([&] { body(step); });
      process_group_.barrier();  // either every rank's KV cache keeps the step, or none does
    });
  });
}

void Runner::write_pages(bool all) {
  if (Residency* residency = store().residency()) all ? residency->write_all() : residency->write_due();
}

DiskReport Runner::disk_report() const {
  return disk() != nullptr ? DiskReport{disk()->counters(), disk()->folder().bytes()} : DiskReport{};
}

std::vector<std::string> Runner::take_warnings() {
  return disk() != nullptr ? disk()->take_warnings() : std::vector<std::string>();
}

// A model without its head is left at its last tap, and has no final state.
Tensor Runner::forward(Pass& pass) const {
  const LayerRange& layer_range = loaded_.slice.layer_range;
  if (layer_range.head) return model().forward(pass);
  pass.watcher = [&, inner = pass.watcher](int64_t layer, const TapPoint& point,
                                           std::span<const Tensor> parts) {
    if (inner) inner(layer, point, parts);
    if (layer + 1 == layer_range.layers &&
        point.name == (layer_range.last_feed_forward ? "out" : "final_out"))
      throw LastLayerReached();
  };
  try {
    return model().forward(pass);
  } catch (const LastLayerReached&) {
    return {};
  }
}

}  // namespace farspan
