#pragma once

// Every decision about how a model is held and run, as one value. Making it reads no weight, no file and no
// environment. engine/loaded_model.h carries it out, and `footprint` reports it.

#include <cstdint>
#include <optional>
#include <string>

#include "cache/layout.h"
#include "formats/cache_format.h"
#include "formats/weight_format.h"
#include "models/model.h"
#include "plan/backend_plan.h"
#include "plan/cache_size.h"
#include "plan/machine.h"
#include "plan/options.h"
#include "scheduler/scheduler.h"

namespace farspan {

// The formats of the matrices of floats, of each track that can hold it, and of the inputs of blocks.
struct HeldFormats {
  WeightFormat weights = WeightFormat::bits16;
  CacheFormat cache = CacheFormat::bits16;
  Activations activations = Activations::by_block_type;
};

// What a plan for a GPU has beside the rest. Its n_cpu_moe is in its options, and is always set.
struct GpuPlan {
  DeviceInfo device{};           // before the weights are loaded
  int64_t usable_bytes = 0;      // those that are free, within gpu_memory_utilization
  int64_t weight_bytes = 0;      // about what loading takes of them
  int64_t spare_ram = 0;         // the bytes that the experts in RAM leave
  BackendPlan expert_backend{};  // the back end that runs the experts in RAM
  MatrixFormats expert_formats{};
  std::string shortfall{};  // says what does not fit and which option to change, or is empty
};

struct Plan {
  // Sizes the KV cache and the scheduler anew, from the budget that a GPU leaves or that all ranks can
  // afford.
  void set_budget(const MemoryBudget& new_budget, const ModelSpec& spec);

  // Returns a kv_memory that holds a context and the windows of a step, in whole MiB.
  int64_t kv_memory_for(int64_t context, const ModelSpec& spec) const;

  ParsedOptions options;
  int64_t max_model_len = 0;
  BackendPlan backend;
  HeldFormats formats;
  std::string precision;      // the coarsest rounding of those formats, as a trace names it
  CacheLayout layout;         // it has each track's format, but no balance, which comes from the weights
  int64_t weight_memory = 0;  // bytes of RAM, if all the weights that the CPU reads are there
  bool weights_fit = true;
  bool uses_graphs = false;  // whether decode steps replay CUDA graphs
  GpuPlan gpu{};
  std::string device_reason{};  // why device "auto" chose as it did
  // Ranks must agree on this, and it enters the disk key. It is the name of the GPU, or "reference", or one
  // name for all the instruction sets that give the same bits. With experts in RAM it has both, and the
  // layers.
  std::string processor{};

  // These follow from the budget.
  MemoryBudget budget{};
  CacheSize cache{};
  SchedulerOptions scheduler{};  // its pages are those in memory, and loading adds those of a kv_dir
  // If this is set, the KV cache stops growing when the machine has no more than these bytes left.
  std::optional<int64_t> memory_reserve{};
};

// Adds to a range of layers what the options need loaded.
LayerRange layer_range_for(const ParsedOptions& options, LayerRange layer_range);

// `spec` describes one rank's shard of the model. A KV cache that is too small is not refused here, so that
// it can be reported, and neither is a GPU; see their `shortfall`. Here device "auto" is the CPU.
Plan make_plan(const ParsedOptions& options, const ModelSpec& spec, const Machine& machine);

}  // namespace farspan
