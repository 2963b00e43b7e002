#include "engine/runner.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <new>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "core/error.h"
#include "core/numbers.h"
#include "engine/disk_options.h"
#include "engine/gpu_memory.h"
#include "engine/host_limits.h"
#include "engine/ranks/whole_tap.h"
#include "engine/span_probe.h"
#include "ops/host_copy.h"

namespace farspan {
namespace {

// A row of logits takes over half a megabyte, and a prompt may want one for each token.
constexpr size_t kLogitRowsAtOnce = 64;

constexpr int64_t kMaxMemoryReserve = 1024 * kMebibyte;

struct ExtentReached : std::exception {};

// A model that we cannot run is the first fault to report: its weights need not be fetched or mended.
Config supported_config(const std::filesystem::path& folder, const EngineOptions& options, Team& team) {
  Config config = Config::load(folder, options.hf_overrides);
  check_supported(config);
  const std::string identity = config.identity();
  require(team.broadcast(identity) == identity, "its config.json in {} differs from that of rank 0",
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
void check_alike(Team& team, const std::string& processor) {
  const std::vector<std::string> all = team.all_gather(processor);
  const auto other = std::ranges::find_if(all, [&](const std::string& name) { return name != all[0]; });
  if (other == all.end()) return;
  refuse(
      "all ranks must compute alike, but rank 0 has {} and rank {} has {}; FARSPAN_ISA chooses among a CPU's "
      "instructions",
      all[0], other - all.begin(), *other);
}

// Inodes and times differ between hosts, so this compares samples of the contents.
void check_same_weights(Team& team, const Checkpoint& checkpoint) {
  if (team.size() == 1) return;
  const std::vector<std::map<std::string, Digest>> all = team.all_gather(checkpoint.samples());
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

Excerpt of_rank(Excerpt excerpt, const Share& share) {
  excerpt.extent.share = share;
  return excerpt;
}

// One ledger serves all the ranks, so their caches and steps must be of one size.
Resources agreed(Team& team, Resources resources) {
  for (const auto part : {&Resources::spare_memory, &Resources::step_scratch, &Resources::gpu_slots})
    resources.*part = team.least(resources.*part);
  return resources;
}

void average_over_ranks(Team& team, const std::vector<float>& own, std::span<float> mean) {
  std::ranges::fill(mean, 0.0F);
  for (const std::vector<float>& term : team.gather<std::vector<float>>(own)) {
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += term[i] / static_cast<float>(team.size());
  }
}

DeviceInfo info_of(Device* device) {
  DeviceInfo info;
  if (device != nullptr) device->enter([&] { info = device->info(); });
  return info;
}

std::unique_ptr<Store> reserve_store(const CacheLayout& layout, const CacheSize& size,
                                     const Placement& placement) {
  std::unique_ptr<Store> store;
  try {
    on_device(placement.device, placement.slots > 0 ? kOffloadAdvice : kCacheAdvice,
              [&] { store = std::make_unique<Store>(layout, size.ledger, size.tiers, placement); });
  } catch (const OutOfDeviceMemory&) {
    throw;
  } catch (const std::bad_alloc&) {
    refuse("the system refused {} bytes of address space for the cache; set a smaller kv_memory",
           size.budget);
  }
  return store;
}

}  // namespace

Runner::Runner(const std::filesystem::path& folder, const EngineOptions& options, const Excerpt& excerpt,
               Team& team, const std::filesystem::path& system_root)
    : team_(team),
      excerpt_(of_rank(excerpt, team.seat().share)),
      overrun_tokens_(options.overrun_tokens),
      speculates_(options.speculative.has_value()),
      config_(supported_config(folder, options, team)),
      checkpoint_(folder),
      // This checks every tensor, so that a fault in the last layer is not found after minutes of reading.
      described_(describe()),
      resources_(divide_resources(
          options, {usable_threads(), team.least(available_memory(system_root) / team.seat().on_host.ranks)},
          described_.weights, stored_bits(options, described_))),
      backend_(make_backend(options, resources_, team.seat().on_host.rank)),
      empty_device_(info_of(backend_->device())),
      model_(load(options)),
      kernels_(backend_->kernels()),
      layout_(*backend_, model_->spec().tracks, cache_format(options, model_->spec()),
              options.kv_dir ? kDiskPageTokens : options.kvcache_block_size),
      exchange_(team.open_exchange(*backend_)),
      ops_(*backend_, exchange_.get()) {
  const ModelSpec& spec = model_->spec();
  check_alike(team, processor_of(empty_device_));
  if (device() != nullptr)
    resources_ = share_gpu(options, resources_, empty_device_, info_of(device()), spec, layout_,
                           team.seat().on_host.ranks);
  resources_ = agreed(team, resources_);
  const CacheSize size = size_cache(options, resources_, spec, layout_).checked();
  checkpoint_.read_unchanged([&] { disk_ = open_disk(options); });
  if (excerpt_.refreshes_cache) outdated_.emplace(*disk_);
  // A device takes all of its memory at once, pinned or not.
  if (!options.kv_memory && device() == nullptr) growth_ = growth_within(size.budget, system_root);
  store_ = reserve_store(layout_, size,
                         {device(), resources_.gpu_slots, disk_.get(), growth_ ? &*growth_ : nullptr});
  scheduler_options_ = size_scheduler(size, resources_, spec, disk_.get());
  scheduler_options_.flops_per_second *= static_cast<double>(team.size());
  scheduler_options_.cache.pages = team.least(scheduler_options_.cache.pages);
  scheduler_options_.cache.tiers = store_->residency();
  if (growth_ && !disk_)
    scheduler_options_.cache.may_grow = [this] { return growth_->allows(layout_.page_bytes); };
  // An offloaded step waits for its transfers, not for its launches.
  if (store_->is_on_device() && !options.enforce_eager) graphs_.emplace(*device());
  if (device() != nullptr) kernels_["decode"] = graphs_ ? "graph" : "eager";
  if (exchange_) kernels_["collectives"] = device() != nullptr ? "nccl" : "mpi";

  const LedgerOptions& cache = scheduler_options_.cache;
  info_ = {.model_type = spec.model_type,
           .vocab_size = spec.vocab_size,
           .layers = spec.layers,
           .heads = spec.heads,
           .max_model_len = context_length(options, spec),
           .eos_tokens = read_eos_tokens(folder, config_),
           .weight_bytes = team.most(spec.weights.held_bytes),
           .kv_cache_dtype = std::string(name_of(cache_format(options, spec))),
           .kv_bytes_per_token = ceil_div(layout_.page_bytes, cache.page_tokens),
           .kv_capacity_tokens = cache.pages * cache.page_tokens,
           .threads = resources_.threads,
           .device = device() != nullptr ? empty_device_.name : "cpu",
           .tensor_parallel_size = team.size(),
           .quantization = options.quantization,
           .weight_bits = resources_.bits.weights};
}

ModelSpec Runner::describe() const {
  ModelSpec spec;
  checkpoint_.read_unchanged([&] { spec = describe_model(config_, &checkpoint_, excerpt_.extent); });
  check_same_weights(team_, checkpoint_);
  return spec;
}

std::unique_ptr<Model> Runner::load(const EngineOptions& options) const {
  std::unique_ptr<Model> model;
  on_device(backend_->device(), kWeightsAdvice, [&] {
    if (backend_->device() != nullptr) check_weights_fit(options, empty_device_, described_.weights);
    checkpoint_.read_unchanged([&] { model = load_model(config_, checkpoint_, *backend_, excerpt_.extent); });
  });
  return model;
}

std::unique_ptr<DiskTier> Runner::open_disk(const EngineOptions& options) const {
  if (!options.kv_dir) return nullptr;
  const CacheOrigin origin{.checkpoint = checkpoint_,
                           .config = config_,
                           .spec = described_,
                           .processor = processor_of(empty_device_),
                           .weight_bits = resources_.bits.weights,
                           .format = cache_format(options, model_->spec())};
  const Folder::Mode mode = excerpt_.refreshes_cache ? Folder::Mode::refresh : Folder::Mode::cache;
  return std::make_unique<DiskTier>(layout_, disk_options(options, origin, mode, team_));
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
  const bool stored = team_.all(tokens.empty() || outdated_->secure(tokens));
  if (stored && !team_.leads()) outdated_->retire(tokens);
  team_.meet();
  if (stored && team_.leads()) outdated_->retire(tokens);

  const RefreshState& own = outdated_->state();
  RefreshState state{.stored = stored,
                     .total_tokens = own.total_tokens,
                     .replaced_tokens = own.replaced_tokens,
                     .keys = team_.all_gather(disk_->key())};
  for (const auto& [files, bytes] : team_.all_gather(std::pair(own.files_removed, own.bytes_removed))) {
    state.files_removed += files;
    state.bytes_removed += bytes;
  }
  return state;
}

bool Runner::run(const Plan& plan, const Reader& read, const std::function<void()>& may_stop,
                 const Watch& watch) {
  if (graphs_ && watch.is_empty() && DecodeGraphs::decodes(plan.batch)) {
    replay(plan, read, may_stop, watch);
    return false;
  }
  StepTaps taps(plan, watch, model_->spec(), device(), team_);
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
      average_over_ranks(team_, probes[i].shares(), team_.leads() ? watch.shares[i] : std::span<float>());
  });
  return taps.patched_a_layer();
}

void Runner::replay(const Plan& plan, const Reader& read, const std::function<void()>& may_stop,
                    const Watch& watch) {
  Plan padded = plan;
  padded.batch = DecodeGraphs::padded(std::move(padded.batch));
  try {
    pass(padded, [&](Pass& step) {
      may_stop();
      const Tensor state = graphs_->run(
          padded.batch, [&] { return forward(step); }, [&] { team_.meet(); });
      read_logits(plan, step, state, read, may_stop, watch);
    });
  } catch (...) {
    if (team_.size() > 1) graphs_.emplace(*device());  // some ranks may have recorded what others have not
    throw;
  }
}

void Runner::pass(const Plan& plan, FunctionRef<void(Pass&)> body) { pass(plan, {}, body); }

void Runner::pass(const Plan& plan, const AttentionObserver& observer, FunctionRef<void(Pass&)> body) {
  const auto with_tracks = [&](std::span<TrackHandle> tracks) {
    Pass step{.ops = ops_,
              .tokens = ops_.integers(plan.batch.tokens),
              .positions = ops_.integers(plan.batch.positions),
              .tracks = tracks,
              .before_layer = {},
              .non_finite = ops_.integers(std::vector<int32_t>(plan.batch.tokens.size())),
              .start_position = excerpt_.start_position};
    if (observer) {
      for (TrackHandle& track : tracks) track.report_to(observer);
    }
    checkpoint_.read_unchanged([&] { body(step); });
    team_.meet();  // so that all the stores keep the step, or none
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
  const Extent& extent = excerpt_.extent;
  if (extent.head) return model_->forward(pass);
  pass.watcher = [&, inner = pass.watcher](int64_t layer, const TapPoint& point,
                                           std::span<const Tensor> parts) {
    if (inner) inner(layer, point, parts);
    if (layer + 1 == extent.layers && point.name == (extent.last_feed_forward ? "out" : "final_out"))
      throw ExtentReached();
  };
  try {
    return model_->forward(pass);
  } catch (const ExtentReached&) {
    return {};
  }
}

void Runner::read_logits(const Plan& plan, const Pass& pass, const Tensor& state, const Reader& read,
                         const std::function<void()>& may_stop, const Watch& watch) {
  if (watch.non_finite != nullptr) watch.non_finite->note_layers(*HostCopy(device(), pass.non_finite));
  const StepTaps taps(plan, watch, model_->spec(), device(), team_);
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
    if (team_.size() > 1) joined = whole_logits(team_, *own, info_.vocab_size);
    if (!team_.leads()) continue;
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
