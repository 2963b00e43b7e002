#pragma once

// From the user's options and the machine to a back end and its share of the machine.

#include <cstdint>
#include <memory>
#include <string>

#include "backends/cpu/cpu_backend.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "ops/backend.h"
#include "plan/machine.h"
#include "plan/options.h"

namespace farspan {

// The formats of the matrices of floats, and of each track that can hold it.
struct HeldFormats {
  WeightFormat weights = WeightFormat::bits16;
  CacheFormat cache = CacheFormat::bits16;
};

HeldFormats choose_formats(const EngineOptions& options, const ModelSpec& spec);

// How an engine uses the machine.
struct Resources {
  int threads = 1;
  Packing packing = Packing::at_load;
  HeldFormats formats{};
  int64_t weight_memory = 0;  // bytes, if all are in memory
  bool weights_fit = true;
  int64_t spare_memory = 0;  // bytes that the cache may take when kv_memory is unset
  int64_t step_scratch = 0;  // bytes
  bool on_gpu = false;
  int64_t gpu_slots = 0;  // with offload
};

struct Host {
  int threads = 1;
  int64_t available_memory = 0;  // before the model is loaded
};

Resources divide_resources(const EngineOptions& options, const Host& host, const WeightSizes& weights,
                           HeldFormats formats = {});

std::unique_ptr<Backend> make_backend(const EngineOptions& options, const Resources& resources,
                                      int64_t gpu = 0);

PageRules page_rules(const EngineOptions& options);

}  // namespace farspan
