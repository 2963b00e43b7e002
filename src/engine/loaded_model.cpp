#include "engine/loaded_model.h"

#include <algorithm>
#include <new>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/integers.h"
#include "engine/on_device.h"
#include "plan/disk_options.h"
#include "plan/gpu_memory.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

constexpr std::string_view kWeightsAdvice =
    "the weights do not fit; use a quantised checkpoint, a larger n_cpu_moe or tensor_parallel_size, or "
    "device='cpu'";
constexpr std::string_view kCacheAdvice =
    "the KV cache does not fit; lower gpu_memory_utilization, num_gpu_blocks or kv_memory, or set "
    "enable_cpu_offload";
constexpr std::string_view kOffloadAdvice =
    "the KV cache does not fit; lower kv_memory, which is pinned, or num_gpu_blocks";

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

ModelSlice of_rank(ModelSlice model_slice, const EngineOptions& options, const Sharding& sharding) {
  model_slice.layer_range = layer_range_for(options, model_slice.layer_range);
  model_slice.layer_range.sharding = sharding;
  return model_slice;
}

// This checks every tensor, so that a fault in the last layer is not found after minutes of reading.
ModelSpec checked_spec(const Config& config, const Checkpoint& checkpoint, const LayerRange& layer_range,
                       ProcessGroup& process_group) {
  ModelSpec spec;
  checkpoint.read_unchanged([&] { spec = describe_model(config, &checkpoint, layer_range); });
  check_same_weights(process_group, checkpoint);
  return spec;
}

// Every rank plans for the memory of the rank that has the least.
Plan plan_here(ParsedOptions options, const LoadedModel& loaded, ProcessGroup& process_group,
               const std::filesystem::path& system_root) {
  const ModelSpec& spec = loaded.spec;
  const Sharding& on_host = process_group.rank_info().local;
  options.overrun_tokens = loaded.slice.overrun_tokens;
  const Machine machine{.threads = usable_threads(),
                        .available_memory = process_group.min(available_memory(system_root) / on_host.ranks),
                        .instruction_set = chosen_instruction_set(),
                        .gpu = find_gpu(options, on_host.rank)};
  Plan plan = make_plan(options, spec, machine);
  if (!plan.options.on_gpu() || options.n_cpu_moe || !spec.has_experts) return plan;

  // More experts in RAM would fit too, and a kv_dir may hold what such a plan has computed.
  std::vector<Plan> plans;
  const int64_t fewest = process_group.max(*plan.options.n_cpu_moe);
  for (int64_t layers = fewest; layers <= (options.kv_dir ? spec.layers : fewest); ++layers) {
    options.n_cpu_moe = layers;
    plans.push_back(make_plan(options, spec, machine));
  }
  size_t chosen = 0;
  loaded.checkpoint.read_unchanged(
      [&] { chosen = first_with_entries(plans, spec, loaded.checkpoint, loaded.config, process_group); });
  return plans[chosen];
}

// One page manager serves all ranks, so their caches and steps must be of one size, though their shards and
// GPUs may differ.
MemoryBudget agreed(ProcessGroup& process_group, MemoryBudget budget) {
  for (const auto part :
       {&MemoryBudget::default_cache, &MemoryBudget::step_scratch, &MemoryBudget::gpu_slots})
    budget.*part = process_group.min(budget.*part);
  return budget;
}

int64_t free_bytes(Device& device) {
  int64_t bytes = 0;
  device.enter([&] { bytes = device.info().free_bytes; });
  return bytes;
}

void load_weights(LoadedModel& loaded, int64_t gpu) {
  Plan& plan = loaded.plan;
  if (!plan.gpu.shortfall.empty()) throw OutOfDeviceMemory("out of GPU memory: " + plan.gpu.shortfall);
  loaded.backend = plan.backend.make(gpu);
  ExpertsInRam in_ram;
  if (plan.options.has_experts_in_ram()) {
    loaded.expert_backend = plan.gpu.expert_backend.make();
    in_ram = {*plan.options.n_cpu_moe, loaded.expert_backend.get(), plan.gpu.expert_formats};
  }
  on_device(loaded.backend->device(), kWeightsAdvice, [&] {
    loaded.checkpoint.read_unchanged([&] {
      loaded.model = load_model(loaded.config, loaded.checkpoint, *loaded.backend, loaded.slice.layer_range,
                                {plan.formats.weights, plan.formats.activations}, in_ram);
    });
  });
  const std::vector<TrackSpec>& tracks = loaded.model->spec().tracks;
  FARSPAN_INVARIANT(tracks.size() == plan.layout.tracks.size());
  for (size_t i = 0; i < tracks.size(); ++i) {
    plan.layout.tracks[i].spec.key_balance = tracks[i].key_balance;
    plan.layout.tracks[i].spec.value_balance = tracks[i].value_balance;
  }
}

void reserve_store(LoadedModel& loaded) {
  const Plan& plan = loaded.plan;
  const Placement placement{loaded.backend->device(), plan.budget.gpu_slots, loaded.disk.get(),
                            loaded.growth ? &*loaded.growth : nullptr, loaded.thread_pool().nodes() > 1};
  try {
    on_device(placement.device, plan.options.offloads() ? kOffloadAdvice : kCacheAdvice, [&] {
      loaded.store =
          std::make_unique<PageStore>(plan.layout, plan.cache.page_manager, plan.cache.tiers, placement);
    });
  } catch (const OutOfDeviceMemory&) {
    throw;
  } catch (const std::bad_alloc&) {
    refuse("the system refused {} bytes of address space for the KV cache; set a smaller kv_memory",
           plan.cache.budget);
  }
}

SchedulerOptions scheduler_with_tiers(LoadedModel& loaded, ProcessGroup& process_group) {
  SchedulerOptions options = loaded.plan.scheduler;
  PageManagerOptions& cache = options.cache;
  if (loaded.disk) cache.pages = std::min(kMaxCachePages, cache.pages + loaded.disk->capacity(cache.pages));
  cache.pages = process_group.min(cache.pages);
  cache.tiers = loaded.store->residency();
  if (loaded.growth && !loaded.disk)
    cache.may_grow = [&loaded](int64_t pages) {
      return loaded.growth->allows(pages * loaded.plan.layout.page_bytes);
    };
  return options;
}

}  // namespace

LoadedModel::LoadedModel(const std::filesystem::path& folder, const EngineOptions& options,
                         const ModelSlice& model_slice, ProcessGroup& process_group,
                         const std::filesystem::path& system_root)
    : slice(of_rank(model_slice, options, process_group.rank_info().world)),
      config(supported_config(folder, options, process_group)),
      checkpoint(folder),
      spec(checked_spec(config, checkpoint, slice.layer_range, process_group)),
      plan(plan_here(options, *this, process_group, system_root)) {
  const bool on_gpu = plan.options.on_gpu();
  load_weights(*this, process_group.rank_info().local.rank);
  exchange = process_group.open_exchange(*backend);
  check_alike(process_group, plan.processor);

  const MemoryBudget budget =
      on_gpu ? gpu_budget(plan, spec, plan.gpu.device.free_bytes - free_bytes(*backend->device()))
             : plan.budget;
  plan.set_budget(agreed(process_group, budget), spec);
  require(plan.cache.shortfall.empty(), "kv_memory must be at least {}, got {}", plan.cache.shortfall,
          plan.cache.budget);

  checkpoint.read_unchanged([&] {
    if (!options.kv_dir) return;
    const Folder::Mode mode = slice.refreshes_cache ? Folder::Mode::refresh : Folder::Mode::cache;
    disk = std::make_unique<DiskTier>(plan.layout,
                                      disk_options(plan, spec, checkpoint, config, mode, process_group));
  });
  if (plan.memory_reserve)
    growth.emplace([system_root] { return available_memory(system_root); }, *plan.memory_reserve);
  reserve_store(*this);
  scheduler_options = scheduler_with_tiers(*this, process_group);

  kernels = backend->kernels(plan.formats.weights, plan.formats.cache);
  if (on_gpu) kernels["decode"] = plan.uses_graphs ? "graph" : "eager";
  if (expert_backend) {
    for (const auto& [op, kernel] :
         expert_backend->kernels(plan.gpu.expert_formats.floats, plan.formats.cache)) {
      if (op.starts_with("linear")) kernels[op + " in RAM"] = kernel;
    }
  }
  if (exchange) kernels["collectives"] = on_gpu ? "nccl" : "mpi";
  info = {.model_type = spec.model_type,
          .vocab_size = spec.vocab_size,
          .layers = spec.layers,
          .heads = spec.heads,
          .max_model_len = plan.max_model_len,
          .eos_tokens = read_eos_tokens(folder, config),
          .weight_bytes = process_group.max(model->spec().weights.held_bytes),
          .kv_cache_dtype = std::string(name_of(plan.formats.cache)),
          .kv_bytes_per_token = ceil_div(plan.layout.page_bytes, plan.layout.page_tokens),
          .kv_capacity_tokens = scheduler_options.cache.pages * plan.layout.page_tokens,
          .threads = plan.backend.threads,
          .device = on_gpu ? plan.gpu.device.name : "cpu",
          .tensor_parallel_size = process_group.size(),
          .quantization = options.quantization,
          .weight_types = checkpoint.weight_types(),
          .device_reason = plan.device_reason,
          .n_cpu_moe = on_gpu ? *plan.options.n_cpu_moe : 0};
}

}  // namespace farspan
