#include "engine/runner.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <string_view>
#include <vector>

#include "engine/hooks/span_probe.h"
#include "engine/on_device.h"
#include "ops/host_copy.h"
#include "parallel/ranks/whole_tap.h"

namespace farspan {
namespace {

// A row of logits takes over half a megabyte, and a prompt may want one for each token.
constexpr size_t kLogitRowsAtOnce = 64;

constexpr std::string_view kStepAdvice =
    "a step does not fit beside the cache; lower gpu_memory_utilization or max_num_batched_tokens";

struct LastLayerReached : std::exception {};

void average_over_ranks(ProcessGroup& process_group, const std::vector<float>& own, std::span<float> mean) {
  std::ranges::fill(mean, 0.0F);
  for (const std::vector<float>& term : process_group.gather<std::vector<float>>(own)) {
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += term[i] / static_cast<float>(process_group.size());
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
  if (loaded_.plan.uses_graphs) graphs_.emplace(*device());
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

bool Runner::run(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
                 const Watch& watch) {
  if (graphs_ && watch.is_empty() && DecodeGraphs::decodes(plan.batch)) {
    replay(plan, read, may_stop, watch);
    return false;
  }
  StepTaps taps(plan, watch, model().spec(), device(), process_group_);
  std::vector<SpanProbe> probes;
  probes.reserve(watch.spans.size());
  for (const SpanQuery& query : watch.spans) probes.emplace_back(query, plan.batch, info().layers);
  const Pass* running = nullptr;
  const AttentionObserver observe = [&](const AttendedPart& part) {
    for (SpanProbe& probe : probes) probe.observe(*running, part);
  };
  pass(plan, probes.empty() ? AttentionObserver() : observe, [&](Pass& step) {
    running = &step;
    step.before_layer = may_stop;
    if (!watch.hooks.empty()) step.watcher = std::bind_front(&StepTaps::show_layer, &taps);
    read_logits(plan, step, forward(step), read, may_stop, watch);
    for (size_t i = 0; i < probes.size(); ++i)
      average_over_ranks(process_group_, probes[i].masses(),
                         process_group_.is_leader() ? watch.masses[i] : std::span<float>());
  });
  return taps.patched_a_layer();
}

void Runner::replay(const StepPlan& plan, const Reader& read, const std::function<void()>& may_stop,
                    const Watch& watch) {
  StepPlan padded = plan;
  padded.batch = DecodeGraphs::padded(std::move(padded.batch));
  try {
    pass(padded, [&](Pass& step) {
      may_stop();
      const Tensor state = graphs_->run(
          padded.batch, [&] { return forward(step); }, [&] { process_group_.barrier(); });
      read_logits(plan, step, state, read, may_stop, watch);
    });
  } catch (...) {
    if (process_group_.size() > 1)
      graphs_.emplace(*device());  // some ranks may have recorded what others have not
    throw;
  }
}

void Runner::pass(const StepPlan& plan, FunctionRef<void(Pass&)> body) { pass(plan, {}, body); }

void Runner::pass(const StepPlan& plan, const AttentionObserver& observer, FunctionRef<void(Pass&)> body) {
  const auto with_tracks = [&](std::span<TrackHandle> tracks) {
    Pass step{.ops = ops_,
              .tokens = ops_.integers(plan.batch.tokens),
              .positions = ops_.integers(plan.batch.positions),
              .tracks = tracks,
              .before_layer = {},
              .non_finite = ops_.integers(std::vector<int32_t>(plan.batch.tokens.size())),
              .start_position = loaded_.slice.start_position};
    if (observer) {
      for (TrackHandle& track : tracks) track.report_to(observer);
    }
    loaded_.checkpoint.read_unchanged([&] { body(step); });
    process_group_.barrier();  // so that all the stores keep the step, or none
  };
  on_device(device(), kStepAdvice, [&] {
    store().copy(plan.copies);
    const auto scope = ops_.scope();
    store().run_step(ops_, plan.batch, with_tracks);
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

void Runner::read_logits(const StepPlan& plan, const Pass& pass, const Tensor& state, const Reader& read,
                         const std::function<void()>& may_stop, const Watch& watch) {
  if (watch.non_finite != nullptr) watch.non_finite->note_layers(*HostCopy(device(), pass.non_finite));
  const StepTaps taps(plan, watch, model().spec(), device(), process_group_);
  const Batch& batch = plan.batch;
  std::vector<int32_t> rows;  // the batch's rows whose logits are wanted
  std::vector<size_t> chunk_of;
  for (size_t chunk = 0; chunk < plan.chunks.size(); ++chunk) {
    for (int32_t row = batch.query_starts[chunk]; row < batch.query_starts[chunk + 1]; ++row) {
      if (batch.positions[row] < plan.chunks[chunk].first_output) continue;
      rows.push_back(row);
      chunk_of.push_back(chunk);
    }
  }
  if (!state) {
    for (size_t i = 0; i < rows.size(); ++i) read(chunk_of[i], batch.positions[rows[i]], {});
    return;
  }
  for (size_t first = 0; first < rows.size(); first += kLogitRowsAtOnce) {
    if (first > 0) may_stop();
    const auto slice_scope = ops_.scope();
    const auto slice = std::span(rows).subspan(first, std::min(kLogitRowsAtOnce, rows.size() - first));
    const HostCopy own(device(), model().logits(ops_, ops_.rows_of(state, ops_.integers(slice))));
    std::vector<float> joined;
    if (process_group_.size() > 1) joined = whole_logits(process_group_, *own, info().vocab_size);
    if (!process_group_.is_leader()) continue;
    const Tensor logits =
        joined.empty() ? *own
                       : Tensor::dense(joined.data(), DType::f32, {std::ssize(slice), info().vocab_size});
    if (watch.non_finite != nullptr) watch.non_finite->note_logits(logits, slice);
    taps.show_logits(slice, logits);
    for (size_t i = 0; i < slice.size(); ++i) {
      read(chunk_of[first + i], batch.positions[slice[i]], std::span(logits.at<float>(i), logits.shape[1]));
    }
  }
}

}  // namespace farspan
