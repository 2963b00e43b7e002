#include "engine/runner.h"

#include <algorithm>
#include <exception>
#include <new>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"
#include "engine/gpu_memory.h"
#include "engine/host_limits.h"
#include "ops/host_copy.h"

namespace farspan {
namespace {

// A row of logits takes over half a megabyte, and a prompt may want one for each token.
constexpr size_t kLogitRowsAtOnce = 64;

struct ExtentReached : std::exception {};

// A model that we cannot run is the first fault to report: its weights need not be fetched or mended.
Config supported_config(const std::filesystem::path& folder, const EngineOptions& options) {
  Config config = Config::load(folder, options.hf_overrides);
  check_supported(config);
  return config;
}

// What the bits of a row depend on, beside the dtype.
std::string processor_of(const DeviceInfo& device) {
  return device.name.empty() ? chosen_instruction_set() : device.name;
}

// The name of a folder in the hub's cache is a commit; two levels up is the model's.
std::string label_of(const std::filesystem::path& folder, const EngineOptions& options, CacheFormat format,
                     const DeviceInfo& device) {
  std::filesystem::path path = std::filesystem::canonical(folder);
  if (path.parent_path().filename() == "snapshots") path = path.parent_path().parent_path();
  return text("{} ({}, {} cache, {})", path.filename().string(), options.dtype, name_of(format),
              processor_of(device));
}

std::unique_ptr<DiskTier> open_disk(const std::filesystem::path& folder, const EngineOptions& options,
                                    const Config& config, const Checkpoint& checkpoint,
                                    const CacheLayout& layout, CacheFormat format, const DeviceInfo& device) {
  if (!options.kv_dir) return nullptr;
  const std::string identity =
      text("arithmetic {} {} {}\n{}{}", kArithmeticVersion, processor_of(device),
           options.dtype == "float32" ? "float32" : "int16", checkpoint.identity(), config.identity());
  return std::make_unique<DiskTier>(layout, DiskOptions{*options.kv_dir, options.kv_disk, identity,
                                                        label_of(folder, options, format, device)});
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

Runner::Runner(const std::filesystem::path& folder, const EngineOptions& options, const Excerpt& excerpt)
    : excerpt_(excerpt),
      overrun_tokens_(options.overrun_tokens),
      config_(supported_config(folder, options)),
      checkpoint_(folder),
      // This checks every tensor, so that a fault in the last layer is not found after minutes of reading.
      weight_sizes_(describe_model(config_, &checkpoint_, excerpt.extent).weights),
      resources_(divide_resources(options, {usable_threads(), available_memory()}, weight_sizes_)),
      backend_(make_backend(options, resources_)),
      empty_device_(info_of(backend_->device())),
      model_(load(options)),
      kernels_(backend_->kernels()),
      layout_(*backend_, model_->spec().tracks, cache_format(options, model_->spec()),
              options.kv_dir ? kDiskPageTokens : options.kvcache_block_size),
      ops_(*backend_) {
  const ModelSpec& spec = model_->spec();
  if (device() != nullptr)
    resources_ = share_gpu(options, resources_, empty_device_, info_of(device()), spec, layout_);
  const CacheSize size = size_cache(options, resources_, spec, layout_).checked();
  disk_ =
      open_disk(folder, options, config_, checkpoint_, layout_, cache_format(options, spec), empty_device_);
  store_ = reserve_store(layout_, size, {device(), resources_.gpu_slots, disk_.get()});
  scheduler_options_ = size_scheduler(size, resources_, spec, disk_.get());
  scheduler_options_.cache.tiers = store_->residency();
  // An offloaded step waits for its transfers, not for its launches.
  if (store_->is_on_device() && !options.enforce_eager) graphs_.emplace(*device());
  if (device() != nullptr) kernels_["decode"] = graphs_ ? "graph" : "eager";

  const LedgerOptions& cache = scheduler_options_.cache;
  info_ = {.model_type = spec.model_type,
           .vocab_size = spec.vocab_size,
           .layers = spec.layers,
           .heads = spec.heads,
           .max_model_len = context_length(options, spec),
           .eos_tokens = read_eos_tokens(folder, config_),
           .weight_bytes = spec.weights.held_bytes,
           .kv_cache_dtype = std::string(name_of(cache_format(options, spec))),
           .kv_bytes_per_token = ceil_div(layout_.page_bytes, cache.page_tokens),
           .kv_capacity_tokens = cache.pages * cache.page_tokens,
           .threads = resources_.threads,
           .device = device() != nullptr ? empty_device_.name : "cpu"};
}

std::unique_ptr<Model> Runner::load(const EngineOptions& options) const {
  std::unique_ptr<Model> model;
  on_device(backend_->device(), kWeightsAdvice, [&] {
    if (backend_->device() != nullptr) check_weights_fit(options, empty_device_, weight_sizes_);
    model = load_model(config_, checkpoint_, *backend_, excerpt_.extent);
  });
  return model;
}

void Runner::run(const Plan& plan, const Reader& read, const std::function<void()>& may_stop,
                 const Watch& watch) {
  const bool replays = graphs_ && watch.is_empty() && DecodeGraphs::decodes(plan.batch);
  if (!replays) {
    const auto body = [&](Pass& step) { read_logits(plan, forward(step), read, may_stop, watch); };
    return pass(plan, body, may_stop, watch);
  }
  Plan padded = plan;
  padded.batch = DecodeGraphs::padded(std::move(padded.batch));
  pass(padded, [&](Pass& step) {
    may_stop();
    read_logits(plan, graphs_->run(padded.batch, [&] { return forward(step); }), read, may_stop, watch);
  });
}

void Runner::pass(const Plan& plan, FunctionRef<void(Pass&)> body, const std::function<void()>& may_stop,
                  const Watch& watch) {
  const auto with_tracks = [&](std::span<TrackHandle> tracks) {
    Pass step{.ops = ops_,
              .tokens = ops_.integers(plan.batch.tokens),
              .positions = ops_.integers(plan.batch.positions),
              .tracks = tracks,
              .before_layer = may_stop,
              .watcher = watch.taps,
              .start_position = excerpt_.start_position};
    const AttentionObserver observer = [&](const AttendedPart& part) {
      for (const auto& observe : watch.attention) observe(step, part);
    };
    if (!watch.attention.empty()) {
      for (TrackHandle& track : tracks) track.report_to(observer);
    }
    body(step);
  };
  on_device(device(), kStepAdvice, [&] {
    store_->copy(plan.copies);
    const auto scope = ops_.scope();
    store_->run_step(ops_, plan.batch, with_tracks);
  });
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

void Runner::read_logits(const Plan& plan, const Tensor& state, const Reader& read,
                         const std::function<void()>& may_stop, const Watch& watch) {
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
    const HostCopy logits(device(), model_->logits(ops_, ops_.rows_of(state, ops_.integers(slice))));
    if (watch.logits) watch.logits(slice, *logits);
    for (size_t i = 0; i < slice.size(); ++i) {
      read(chunk_of[first + i], batch.positions[slice[i]], std::span(logits->at<float>(i), logits->shape[1]));
    }
  }
}

}  // namespace farspan
