#include "engine/runner.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <new>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "core/error.h"
#include "core/integers.h"
#include "engine/hooks/span_probe.h"
#include "ops/host_copy.h"
#include "parallel/ranks/whole_tap.h"
#include "plan/disk_options.h"
#include "plan/gpu_memory.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

// A row of logits takes over half a megabyte, and a prompt may want one for each token.
constexpr size_t kLogitRowsAtOnce = 64;

constexpr int64_t kMaxMemoryReserve = 1024 * kMebibyte;

struct LastLayerReached : std::exception {};

// A model that we cannot run is the first fault to report: its weights need not be fetched or mended.
Config supported_config(const std::filesystem::path& folder, const EngineOptions& options,
                        ProcessGroup& process_group) {
  Config config = Config::load(folder, options.hf_overrides);
  check_supported(config);
  const std::string identity = config.identity();
  require(process_group.broadcast(identity) == identity, "its config.json in {} differs from that of rank 0",
          folder.string());
  return config;
}

// What the bits of a row depend on, beside the dtype.
std::string processor_of(const DeviceInfo& device) {
  if (!device.name.empty()) return device.name;
  const std::string name = chosen_instruction_set();
  return name == "reference" ? name : rounding_of(name);
}

// Ranks that round differently could choose different experts or keys.
void check_alike(ProcessGroup& process_group, const std::string& processor) {
  const std::vector<std::string> all = process_group.all_gather(processor);
  const auto other = std::ranges::find_if(all, [&](const std::string& name) { return name != all[0]; });
  if (other == all.end()) return;
  refuse(
      "all ranks must compute alike, but rank 0 has {} and rank {} has {}; FARSPAN_ISA chooses among a CPU's "
      "instructions",
      all[0], other - all.begin(), *other);
}

// Inodes and times differ between hosts, so this compares samples of the contents.
void check_same_weights(ProcessGroup& process_group, const Checkpoint& checkpoint) {
  if (process_group.size() == 1) return;
  const std::vector<std::map<std::string, Digest>> all = process_group.all_gather(checkpoint.samples());
  std::map<std::string, size_t> first_holder;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    bool shares_a_file = rank == 0;
    for (const auto& [file, sample] : all[rank]) {
      const size_t first = first_holder.try_emplace(file, rank).first->second;
      shares_a_file |= first != rank;
      require(all[first].at(file) == sample,
              "all ranks must hold the same weights, but {} differs between rank {} and rank {}",
              (checkpoint.folder() / file).string(), first, rank);
    }
    require(shares_a_file,
            "all ranks must hold the same weights, but rank {} has other files in {} than rank 0", rank,
            checkpoint.folder().string());
  }
}

// A lone engine leaves the machine half as much as its cache may take, and so never comes to this reserve.
CacheGrowth growth_within(int64_t budget, const std::filesystem::path& system_root) {
  return {[system_root] { return available_memory(system_root); }, std::min(budget / 4, kMaxMemoryReserve)};
}

ModelSlice of_rank(ModelSlice model_slice, const Sharding& share) {
  model_slice.layer_range.share = share;
  return model_slice;
}

// One page manager serves all the ranks, so their caches and steps must be of one size.
Resources agreed(ProcessGroup& process_group, Resources resources) {
  for (const auto part : {&Resources::spare_memory, &Resources::step_scratch, &Resources::gpu_slots})
    resources.*part = process_group.min(resources.*part);
  return resources;
}

void average_over_ranks(ProcessGroup& process_group, const std::vector<float>& own, std::span<float> mean) {
  std::ranges::fill(mean, 0.0F);
  for (const std::vector<float>& term : process_group.gather<std::vector<float>>(own)) {
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += term[i] / static_cast<float>(process_group.size());
  }
}

DeviceInfo info_of(Device* device) {
  DeviceInfo info;
  if (device != nullptr) device->enter([&] { info = device->info(); });
  return info;
}

std::unique_ptr<PageStore> reserve_store(const CacheLayout& layout, const CacheSize& size,
                                         const Placement& placement) {
  std::unique_ptr<PageStore> store;
  try {
    on_device(placement.device, placement.slots > 0 ? kOffloadAdvice : kCacheAdvice,
              [&] { store = std::make_unique<PageStore>(layout, size.page_manager, size.tiers, placement); });
  } catch (const OutOfDeviceMemory&) {
    throw;
  } catch (const std::bad_alloc&) {
    refuse("the system refused {} bytes of address space for the cache; set a smaller kv_memory",
           size.budget);
  }
  return store;
}

}  // namespace

Runner::Runner(const std::filesystem::path& folder, const EngineOptions& options,
               const ModelSlice& model_slice, ProcessGroup& process_group,
               const std::filesystem::path& system_root)
    : process_group_(process_group),
      model_slice_(of_rank(model_slice, process_group.rank_info().world)),
      overrun_tokens_(model_slice.overrun_tokens),
      speculates_(options.speculative.has_value()),
      config_(supported_config(folder, options, process_group)),
      checkpoint_(folder),
      // This checks every tensor, so that a fault in the last layer is not found after minutes of reading.
      described_(describe()),
      resources_(divide_resources(
          options,
          {usable_threads(),
           process_group.min(available_memory(system_root) / process_group.rank_info().local.ranks)},
          described_.weights, choose_formats(options, described_))),
      backend_(make_backend(options, resources_, process_group.rank_info().local.rank)),
      empty_device_(info_of(backend_->device())),
      model_(load(options)),
      kernels_(backend_->kernels(resources_.formats.weights, resources_.formats.cache)),
      layout_(backend_->page_rules(), model_->spec().tracks,
              track_formats(model_->spec().tracks, resources_.formats.cache),
              options.kv_dir ? kDiskPageTokens : options.kvcache_block_size),
      exchange_(process_group.open_exchange(*backend_)),
      ops_(*backend_, exchange_.get()) {
  const ModelSpec& spec = model_->spec();
  check_alike(process_group, processor_of(empty_device_));
  if (device() != nullptr)
    resources_ = share_gpu(options, resources_, empty_device_, info_of(device()), spec, layout_,
                           process_group.rank_info().local.ranks);
  resources_ = agreed(process_group, resources_);
  ParsedOptions parsed(options);
  parsed.overrun_tokens = overrun_tokens_;
  const CacheSize size = size_cache(parsed, resources_, spec, layout_).checked();
  checkpoint_.read_unchanged([&] { disk_ = open_disk(options); });
  if (model_slice_.refreshes_cache) outdated_.emplace(*disk_);
  // A device takes all of its memory at once, pinned or not.
  if (!options.kv_memory && device() == nullptr) growth_ = growth_within(size.budget, system_root);
  store_ = reserve_store(layout_, size,
                         {device(), resources_.gpu_slots, disk_.get(), growth_ ? &*growth_ : nullptr});
  scheduler_options_ = size_scheduler(size, resources_, spec, disk_.get());
  scheduler_options_.flops_per_second *= static_cast<double>(process_group.size());
  scheduler_options_.cache.pages = process_group.min(scheduler_options_.cache.pages);
  scheduler_options_.cache.tiers = store_->residency();
  if (growth_ && !disk_)
    scheduler_options_.cache.may_grow = [this] { return growth_->allows(layout_.page_bytes); };
  // An offloaded step waits for its transfers, not for its launches.
  if (store_->is_on_device() && !options.enforce_eager) graphs_.emplace(*device());
  if (device() != nullptr) kernels_["decode"] = graphs_ ? "graph" : "eager";
  if (exchange_) kernels_["collectives"] = device() != nullptr ? "nccl" : "mpi";

  const PageManagerOptions& cache = scheduler_options_.cache;
  info_ = {.model_type = spec.model_type,
           .vocab_size = spec.vocab_size,
           .layers = spec.layers,
           .heads = spec.heads,
           .max_model_len = context_length(options, spec),
           .eos_tokens = read_eos_tokens(folder, config_),
           .weight_bytes = process_group.max(spec.weights.held_bytes),
           .kv_cache_dtype = std::string(name_of(resources_.formats.cache)),
           .kv_bytes_per_token = ceil_div(layout_.page_bytes, cache.page_tokens),
           .kv_capacity_tokens = cache.pages * cache.page_tokens,
           .threads = resources_.threads,
           .device = device() != nullptr ? empty_device_.name : "cpu",
           .tensor_parallel_size = process_group.size(),
           .quantization = options.quantization};
  precision_ = info_.kv_cache_dtype == "fp8" ? "fp8" : info_.quantization.value_or(info_.kv_cache_dtype);
  if (precision_ == "16-bit" && resources_.formats.weights == WeightFormat::bits12) precision_ = "12-bit";
}

ModelSpec Runner::describe() const {
  ModelSpec spec;
  checkpoint_.read_unchanged([&] { spec = describe_model(config_, &checkpoint_, model_slice_.layer_range); });
  check_same_weights(process_group_, checkpoint_);
  return spec;
}

std::unique_ptr<Model> Runner::load(const EngineOptions& options) const {
  std::unique_ptr<Model> model;
  on_device(backend_->device(), kWeightsAdvice, [&] {
    if (backend_->device() != nullptr) check_weights_fit(options, empty_device_, described_.weights);
    checkpoint_.read_unchanged([&] {
      model =
          load_model(config_, checkpoint_, *backend_, model_slice_.layer_range, resources_.formats.weights);
    });
  });
  return model;
}

std::unique_ptr<DiskTier> Runner::open_disk(const EngineOptions& options) const {
  if (!options.kv_dir) return nullptr;
  const CacheOrigin origin{.checkpoint = checkpoint_,
                           .config = config_,
                           .spec = described_,
                           .processor = processor_of(empty_device_),
                           .weight_bits = format_info(resources_.formats.weights).bits,
                           .format = resources_.formats.cache};
  const Folder::Mode mode = model_slice_.refreshes_cache ? Folder::Mode::refresh : Folder::Mode::cache;
  return std::make_unique<DiskTier>(layout_, disk_options(options, origin, mode, process_group_));
}

RefreshState Runner::advance_refresh() {
  RefreshState state = retire_outdated(outdated_->state().tokens);
  outdated_->advance();
  state.tokens = outdated_->state().tokens;
  state.start = outdated_->state().start;
  return state;
}

// Rank 0's entries say what is left to do, so they go last.
RefreshState Runner::retire_outdated(const std::vector<int32_t>& tokens) {
  const bool stored = process_group_.all(tokens.empty() || outdated_->secure(tokens));
  if (stored && !process_group_.is_leader()) outdated_->retire(tokens);
  process_group_.barrier();
  if (stored && process_group_.is_leader()) outdated_->retire(tokens);

  const RefreshState& own = outdated_->state();
  RefreshState state{.stored = stored,
                     .total_tokens = own.total_tokens,
                     .replaced_tokens = own.replaced_tokens,
                     .keys = process_group_.all_gather(disk_->key())};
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
  StepTaps taps(plan, watch, model_->spec(), device(), process_group_);
  std::vector<SpanProbe> probes;
  probes.reserve(watch.spans.size());
  for (const SpanQuery& query : watch.spans) probes.emplace_back(query, plan.batch, info_.layers);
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
              .start_position = model_slice_.start_position};
    if (observer) {
      for (TrackHandle& track : tracks) track.report_to(observer);
    }
    checkpoint_.read_unchanged([&] { body(step); });
    process_group_.barrier();  // so that all the stores keep the step, or none
  };
  on_device(device(), kStepAdvice, [&] {
    store_->copy(plan.copies);
    const auto scope = ops_.scope();
    store_->run_step(ops_, plan.batch, with_tracks);
  });
}

void Runner::write_pages(bool all) {
  if (Residency* residency = store_->residency()) all ? residency->write_all() : residency->write_due();
}

DiskReport Runner::disk_report() const {
  return disk_ ? DiskReport{disk_->counters(), disk_->folder().bytes()} : DiskReport{};
}

std::vector<std::string> Runner::take_warnings() {
  return disk_ ? disk_->take_warnings() : std::vector<std::string>();
}

// A model without its head is left at its last tap, and has no final state.
Tensor Runner::forward(Pass& pass) const {
  const LayerRange& layer_range = model_slice_.layer_range;
  if (layer_range.head) return model_->forward(pass);
  pass.watcher = [&, inner = pass.watcher](int64_t layer, const TapPoint& point,
                                           std::span<const Tensor> parts) {
    if (inner) inner(layer, point, parts);
    if (layer + 1 == layer_range.layers &&
        point.name == (layer_range.last_feed_forward ? "out" : "final_out"))
      throw LastLayerReached();
  };
  try {
    return model_->forward(pass);
  } catch (const LastLayerReached&) {
    return {};
  }
}

void Runner::read_logits(const StepPlan& plan, const Pass& pass, const Tensor& state, const Reader& read,
                         const std::function<void()>& may_stop, const Watch& watch) {
  if (watch.non_finite != nullptr) watch.non_finite->note_layers(*HostCopy(device(), pass.non_finite));
  const StepTaps taps(plan, watch, model_->spec(), device(), process_group_);
  const Batch& batch = plan.batch;
  std::vector<int32_t> rows;  // of the batch, whose logits are wanted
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
    const HostCopy own(device(), model_->logits(ops_, ops_.rows_of(state, ops_.integers(slice))));
    std::vector<float> joined;
    if (process_group_.size() > 1) joined = whole_logits(process_group_, *own, info_.vocab_size);
    if (!process_group_.is_leader()) continue;
    const Tensor logits =
        joined.empty() ? *own
                       : Tensor::dense(joined.data(), DType::f32, {std::ssize(slice), info_.vocab_size});
    if (watch.non_finite != nullptr) watch.non_finite->note_logits(logits, slice);
    taps.show_logits(slice, logits);
    for (size_t i = 0; i < slice.size(); ++i) {
      read(chunk_of[first + i], batch.positions[slice[i]], std::span(logits.at<float>(i), logits.shape[1]));
    }
  }
}

}  // namespace farspan
